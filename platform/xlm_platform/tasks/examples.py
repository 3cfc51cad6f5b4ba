"""A task's examples, and what one file holds of them."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from xlm_models.config import TaskKind


class Example(NamedTuple):
    texts: tuple[str, ...]  # A sentence, a pair, or for tagging the words.
    labels: tuple[str, ...]  # One, or one for each word.


Split = dict[str, list[Example]]  # By language.


@dataclass(frozen=True)
class UsedColumns:
    texts: tuple[str, ...]
    label: str | None
    language: str | None = None
    by_name: bool = True  # False in a table with no header.


@dataclass(frozen=True)
class TaskFile:
    """The labelled examples of one file. GLUE's test files, for example, have none."""

    by_language: Split = field(default_factory=dict)  # Under "" if the file does not tell.
    kind: TaskKind = "classification"
    metric: str | None = None  # If its layout is that of a benchmark which reports another than the usual one.
    columns: UsedColumns | None = None
    class_names: tuple[str, ...] = ()  # In the order of the integers that stand for them in the file.
    first_places: dict[str, str] = field(default_factory=dict)  # Where each label first stands, as in "line 7".
    remarks: Counter[str] = field(default_factory=Counter)  # How many rows were skipped or joined, and why.

    @property
    def examples(self) -> list[Example]:
        return [example for examples in self.by_language.values() for example in examples]

    @property
    def text_count(self) -> int:
        """How many texts an example has: two for pairs, and else one."""
        return len(self.columns.texts) if self.columns else 1


def labels_in(*splits: Split) -> Counter[str]:
    """Count each label's examples, or each tag's words."""
    examples = chain.from_iterable(of_language for split in splits for of_language in split.values())
    return Counter(chain.from_iterable(map(attrgetter("labels"), examples)))
