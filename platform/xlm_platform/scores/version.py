"""Stored scores say by which rules they were taken, so that no table mixes two sets of rules."""

from typing import Annotated

from pydantic import AliasChoices, Field

from xlm_models.config import Task
from xlm_models.errors import UserError
from xlm_platform.storage.location import Location

SCORING_VERSION = 1
# For each kind of task, the first version whose scores compare with today's.
# Version 0 read a word's tag on its first piece, even where that was a bare word mark.
_COMPARABLE_SINCE = {"tagging": 1}

# Format 1 stores the version as a flag, or not at all.
ScoringVersion = Annotated[int, Field(validation_alias=AliasChoices("scoring_version", "skips_marks"))]


def check_scoring_version(stored: int, task: Task, folder: Location) -> None:
    """Raise if new scores of this task would not compare with those stored in the folder."""
    if stored < _COMPARABLE_SINCE.get(task.kind, 0):
        raise UserError(
            f"The trials in {folder} were scored by an earlier rule, so new ones would not compare with them. "
            "Use name=OTHER."
        )
