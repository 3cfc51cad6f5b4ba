"""What each setting does beside holding a value, and what it means. Both are written on its field.

Code that needs all the settings of one kind, such as those that may change when a run resumes, asks for their role.
"""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from pydantic import Field
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

REQUIRED: Any = PydanticUndefined


class Role(Flag):
    """Every setting is either FIXED or FREE, and may have any of the other roles too."""

    FIXED = auto()  # Work that has begun is refused if this differs.
    FREE = auto()  # It may differ between launches.
    FIXED_IN_SEARCH = auto()  # It is free in a run, but a search's trials would no longer compare if it changed.
    SHARED = auto()  # It is the same for all trials of a search, so it cannot be an axis.
    PREPARES = auto()  # Each value needs prepared data of its own.
    HOLDS_OUT = auto()  # It decides which lines are held out for validation.
    PATH = auto()  # It holds paths, which count from the job file.
    MODEL = auto()  # It names a model, by a path or by a name on the hub.
    SCHEDULE = auto()  # It may be a schedule, as in {0: 64, 25%: 512}.
    LANGUAGES = auto()  # Its items or keys are languages, which the corpus must have.


@dataclass(frozen=True)
class Marks:
    """What a field carries beside pydantic's own description."""

    role: Role
    default_in_words: str | None  # For a default that is not a plain value.
    see: str | None  # A page of the docs that says more.


def setting(
    default: Any,
    role: Role,
    meaning: str,
    default_in_words: str | None = None,
    see: str | None = None,
    alias: str | None = None,
) -> Any:
    """Make the field of a setting. The job reference and the editor's schema show its `meaning`."""
    field = Field(default=default, description=meaning, alias=alias)
    field.metadata.append(Marks(role, default_in_words, see))
    return field


def marks_of(field: FieldInfo) -> Marks:
    """Return a field's marks. Raise ValueError if it was not made by `setting`."""
    [marks] = (entry for entry in field.metadata if isinstance(entry, Marks))
    return marks
