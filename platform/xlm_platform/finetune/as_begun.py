"""A fine-tuning that has begun keeps its labels and its metric, however a later release would read its task."""

import re
from collections.abc import Iterator
from dataclasses import replace

from xlm_models.config import Task
from xlm_platform.finetune.records import FinetuneRecord, fixed_settings
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.resume_rules import changed_settings
from xlm_platform.storage.layout import FINETUNING
from xlm_platform.tasks.checks import Findings
from xlm_platform.tasks.dataset import Dataset
from xlm_platform.tasks.examples import labels_in
from xlm_platform.tasks.splits import DEFAULT_SOURCE

_FIRST_ENTITY_TAG = re.compile(r"O|[BIES]-\S+")


def as_it_began(job: FinetuneJob, dataset: Dataset) -> Dataset:
    """Return the dataset as the job's stored run has it, if that run has the same settings and examples."""
    stored = (job.folder / FINETUNING).read_record(FinetuneRecord)
    if stored is None or not stored.settings:
        return dataset
    for reading in _readings(job, dataset):
        if changed_settings(job, stored.settings, fixed_settings(job, reading)):
            continue
        task, metric = (stored.task, stored.metric) if stored.task else _unrecorded_task(job, reading)
        return replace(reading, task=task, metric=job.task.metric or metric or reading.metric, findings=Findings())
    return dataset


def _readings(job: FinetuneJob, dataset: Dataset) -> Iterator[Dataset]:
    """Yield the dataset, and if it has one language, the same as it was read before a lone folder could name that."""
    yield dataset
    if {*dataset.train, *dataset.test} == {dataset.source}:
        code = job.task.source or DEFAULT_SOURCE
        train, dev, test = ({code: split[dataset.source]} for split in (dataset.train, dataset.dev, dataset.test))
        yield replace(dataset, source=code, train=train, dev=dev, test=test)


def _unrecorded_task(job: FinetuneJob, dataset: Dataset) -> tuple[Task, str]:
    """Return the task and the metric of a run whose record has neither. Its outputs are in the order of spelling."""
    kind = job.task.kind or dataset.kind_of_files
    if kind == "regression":
        return dataset.task, dataset.metric
    labels = set(labels_in(dataset.train))
    if kind == dataset.task.kind:
        labels.update(dataset.task.labels)
    else:  # Its scores were taken for classes. Some of them may be in the part that was cut for dev.
        labels.update(labels_in(dataset.dev))
    task = Task(kind, tuple(sorted(labels)))
    is_scored_alike = kind == dataset.task.kind and (kind != "tagging" or all(map(_FIRST_ENTITY_TAG.fullmatch, labels)))
    return task, dataset.metric if is_scored_alike else "accuracy"
