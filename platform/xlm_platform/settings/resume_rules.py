"""Which settings a run keeps for life, and the refusal when they change."""

from contextlib import suppress
from typing import Any

import xxhash

from xlm_models.errors import UserError
from xlm_platform.settings.base import BaseJob
from xlm_platform.settings.pretraining import Job
from xlm_platform.settings.roles import Role
from xlm_platform.storage.location import Location


def fixed_settings(job: Job) -> dict[str, Any]:
    """Return what a run stores of its job, and compares at each launch."""
    fixed = job.flat_with(Role.FIXED)
    if job.model.parameters:  # Then these follow from it.
        del fixed["model.width"], fixed["model.heads"]
    if job.data.languages:
        fixed["data.languages"] = sorted(set(job.data.languages))
    if job.vocab.codes:  # The file counts by its content.
        del fixed["vocab.codes"]
        with suppress(OSError):  # A run has its vocabulary, and goes on without the file.
            fixed["vocab.codes"] = xxhash.xxh3_64_hexdigest(Location.of(job.vocab.codes).read())
    return fixed


def changed_settings(job: BaseJob, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """List the settings that differ from the stored ones. Keys that only one side has are ignored."""
    changed = []
    for key, was in before.items():
        if key not in now or now[key] == was:
            continue
        if not (job.has_role(key, Role.MODEL) and _moved_along(job, was, now[key])):
            changed.append(key)
    return changed


def refuse_changes(job: BaseJob, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Raise if a setting differs from the stored one."""
    if changed := changed_settings(job, before, now):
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
