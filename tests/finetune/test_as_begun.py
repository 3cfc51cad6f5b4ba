"""A fine-tuning that has begun keeps the outputs and the metric that it began with."""

import pytest

from tests.corpus.helpers import write_files
from tests.tasks.helpers import job_on, table
from xlm_models.config import Task
from xlm_models.errors import UserError
from xlm_platform.finetune.as_begun import as_it_began
from xlm_platform.finetune.records import FinetuneRecord, fixed_settings
from xlm_platform.settings.finetuning import FinetuneJob, TaskData
from xlm_platform.settings.load import load
from xlm_platform.storage.layout import FINETUNING
from xlm_platform.tasks.summary import read_and_tell


@pytest.mark.parametrize(
    ("lines", "now", "then"),
    [
        (table("a", [2, 10, 1]), (("1", "2", "10"), "accuracy"), Task("classification", ("1", "10", "2"))),
        (table("a", [1, 1.5, 2]), (("score",), "pearson"), Task("classification", ("1", "1.5", "2"))),
        (["a\tU-PER", "b\tO"], (("O", "U-PER"), "entity_f1"), Task("tagging", ("O", "U-PER"))),
    ],
)
def test_a_record_without_labels_is_read_as_it_was_then(tmp_path, lines, now, then):
    folder = write_files(tmp_path / "task", dict.fromkeys(["train.tsv", "dev.tsv", "test.tsv"], lines))
    job = load(FinetuneJob, job_on(folder) | {"storage": str(tmp_path / "runs")})
    dataset = as_it_began(job, read_and_tell(job.task))
    assert (dataset.task.labels, dataset.metric) == now
    with pytest.raises(UserError, match="Overlap"):
        dataset.check()

    (job.folder / FINETUNING).write_record(FinetuneRecord(fixed_settings(job, dataset), "id"))
    begun = as_it_began(job, dataset)
    begun.check()
    assert (begun.task, begun.metric, begun.digest) == (then, "accuracy", dataset.digest)

    (job.folder / FINETUNING).write_record(FinetuneRecord(fixed_settings(job, dataset), "id", dataset.task, now[1]))
    assert as_it_began(job, dataset) == dataset


def test_a_run_that_took_a_lone_folder_for_english_goes_on(tmp_path):
    folder = write_files(tmp_path / "swa", {f"{split}.tsv": table(split) for split in ("train", "dev", "test")})
    job = load(FinetuneJob, job_on(folder) | {"storage": str(tmp_path / "runs")})
    as_english = read_and_tell(TaskData(data={"path": str(folder), "language": "en"}))
    assert as_it_began(job, read_and_tell(job.task)).source == "swa"
    (job.folder / FINETUNING).write_record(FinetuneRecord(fixed_settings(job, as_english), "id"))
    assert as_it_began(job, read_and_tell(job.task)) == as_english
