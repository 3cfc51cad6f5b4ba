"""The settings for the data of `xlm evaluate`. They are a job's, so that any advice about a job holds here too."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xlm_models.errors import UserError
from xlm_platform.output.quoting import quoted
from xlm_platform.settings.data import Data
from xlm_platform.settings.finetuning import FinetuneJob, TaskData
from xlm_platform.settings.load import load
from xlm_platform.settings.pretraining import Job

# The settings that each measure reads.
_KEYS = {"retrieval": ("data.parallel", "data.aliases"), "probe": ("task",), "loss": ("data.text", "data.aliases")}


def data_settings(
    measure: str,
    path: str,
    overrides: Sequence[str],
    languages: Sequence[str] | None,
    lang: str | None,
    most: int | None,
) -> Data | TaskData:
    """Return the task for a probe, and else the data section. `path` is that of the data, or of a job file."""
    if measure not in _KEYS:
        raise UserError(f"There is no measure {measure!r}. Choose retrieval, probe or loss.")
    for override in overrides:
        key = override.partition("=")[0]
        if not f"{key}.".startswith(tuple(f"{allowed}." for allowed in _KEYS[measure])):
            raise UserError(f"{measure} takes settings under {' and '.join(_KEYS[measure])}, and not {quoted(key)}.")
    is_job_file = Path(path).suffix.lower() in (".yaml", ".yml")
    if measure == "probe":
        job: Any = path if is_job_file else {"model": {"from": "unused"}, "task": {"data": {"path": path}}}
        options = {"languages": languages, "source": lang, "max_train": most, "max_test": most}
        task = load(FinetuneJob, job, overrides).task
        return TaskData.model_validate(task.model_dump() | {key: value for key, value in options.items() if value})
    job = path if is_job_file else {"data": {"text": {"path": path}, "parallel": {"path": path}}}
    data = load(Job, job, overrides).data
    if measure == "retrieval" and not data.parallel:
        raise UserError(f"{path} has no data.parallel to retrieve from.")
    text = data.valid or data.text
    if lang:
        text = [source.model_copy(update={"language": lang}) for source in text]
    return data.model_copy(update={"text": text})
