"""Which settings a run keeps for life, and the refusal when they change."""

from contextlib import suppress
from typing import Any

import xxhash

from xlm_models.errors import UserError
from xlm_platform.settings.base import BaseJob
from xlm_platform.settings.pretraining import Job
from xlm_platform.storage.location import Location

# These may differ between launches of one run. The text is compared by its digest, and the model by its shape.
_FREE_SECTIONS = ("name", "storage", "cluster", "tracking", "evaluate", "search")
_FREE_KEYS = {
    *("data.text", "data.valid", "data.parallel", "data.check_text", "vocab.codes", "model.size"),
    *("train.steps", "train.patience", "train.final_model", "train.log_every", "train.valid_every"),
    *("train.checkpoint_every", "train.keep_checkpoints"),
    *("train.micro_batch", "train.precision", "train.compile", "train.activation_checkpointing", "train.sharded"),
}
_PATHS_OF_MODELS = ("model.from", "vocab.from")


def fixed_settings(job: Job) -> dict[str, Any]:
    free = _FREE_KEYS | ({"model.width", "model.heads"} if job.model.parameters else set())
    fixed = {key: own for key, own in job.flat().items() if key not in free and key.split(".")[0] not in _FREE_SECTIONS}
    fixed["data.languages"] = job.data.languages and sorted(set(job.data.languages))
    with suppress(OSError):  # A run has its vocabulary, and goes on without the file.
        fixed["vocab.codes"] = job.vocab.codes and xxhash.xxh3_64_hexdigest(Location.of(job.vocab.codes).read())
    return fixed


def refuse_changes(job: BaseJob, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Raise if a setting differs from the stored one. Keys that only one side has are ignored."""
    changed = [key for key, was in before.items() if now.get(key, was) != was]
    changed = [key for key in changed if not (key in _PATHS_OF_MODELS and _moved_along(job, before[key], now[key]))]
    if changed:
        changes = "; ".join(f"{key} (was {before[key]}, now {now[key]})" for key in changed)
        raise UserError(
            f"{job.folder} was started with other settings: {changes}. "
            "Put them back to go on with it, or use name=OTHER for a new run."
        )


def _moved_along(job: BaseJob, was: str | None, now: str | None) -> bool:
    """Tell whether a path lies within the storage, and differs only in where the storage is."""
    storage = job.root.name.partition("?")[0]
    if not (was and now and now.startswith(f"{storage}/")):
        return False
    return was.endswith(now.removeprefix(storage))
