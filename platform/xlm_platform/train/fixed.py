"""Which settings a run keeps for life, and the refusal when they change."""

from typing import Any

from xlm_models.errors import UserError
from xlm_platform.settings.common import BaseJob
from xlm_platform.settings.pretraining import Job

# These may differ between launches of one run. The text is compared by its digest, and the model by its shape.
_FREE_SECTIONS = ("name", "storage", "cluster", "tracking", "evaluate", "search")
_FREE_KEYS = {
    *("data.text", "data.valid", "data.parallel", "data.languages", "data.aliases", "vocab.codes", "model.size"),
    *("train.steps", "train.patience", "train.log_every", "train.valid_every"),
    *("train.checkpoint_every", "train.keep_checkpoints"),
    *("train.micro_batch", "train.precision", "train.compile", "train.activation_checkpointing", "train.sharded"),
}


def fixed_settings(job: Job) -> dict[str, Any]:
    free = _FREE_KEYS | ({"model.width", "model.heads"} if job.model.parameters else set())
    return {key: own for key, own in job.flat().items() if key not in free and key.split(".")[0] not in _FREE_SECTIONS}


def refuse_changes(job: BaseJob, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Of the keys that both have."""
    if changed := [f"{key} (was {was}, now {now[key]})" for key, was in before.items() if now.get(key, was) != was]:
        raise refusal(job, changed)


def refusal(job: BaseJob, changes: list[str]) -> UserError:
    return UserError(
        f"{job.folder} was started with other settings: {'; '.join(changes)}. "
        "Put them back to go on with it, or use name=OTHER for a new run."
    )
