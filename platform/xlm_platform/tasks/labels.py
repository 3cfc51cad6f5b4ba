"""From the labels as they are written to a task's classes or tags, in their order."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal

from xlm_models.config import Task, TaskKind
from xlm_models.errors import UserError
from xlm_platform.output.console import some_of
from xlm_platform.output.quoting import quoted
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.tasks.columns import NUMBER
from xlm_platform.tasks.examples import Example, Split, labels_in
from xlm_platform.tasks.tags import OUTSIDE, entity_type, is_entity_tag

MAX_LABELS = 10_000
_LONGEST_NUMBER = 20
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_WRITTEN_LIST = re.compile(r"\[.*,.*\]", re.DOTALL)

Changes = dict[str, str | None]  # A label's new name, or None if its rows are left out.


def label_changes(counts: Counter[str], kind: TaskKind, settings: TaskData, notes: list[str]) -> Changes:
    """Return what task.rename_labels, task.drop_labels and the merging of twins make of each label that changes."""
    names = {label: settings.rename_labels.get(label, label) for label in counts}
    if kind == "regression":
        names = {label: unicodedata.normalize("NFKC", name).replace(",", ".") for label, name in names.items()}
    else:
        renamed = Counter[str]()
        for label, name in names.items():
            renamed[name] += counts[label]
        merged = _merged_twins(renamed, settings.rename_labels.keys(), notes)
        names = {label: merged.get(name, name) for label, name in names.items()}
    changes: Changes = dict(names)
    for unwanted in settings.drop_labels or ():
        dropped = [label for label, name in names.items() if unwanted in (label, name, entity_type(name))]
        changes |= dict.fromkeys(dropped, OUTSIDE if kind == "tagging" else None)
        what = "words become O" if kind == "tagging" else "rows are left out"
        notes.append(f"task.drop_labels has {quoted(unwanted)}: {sum(counts[label] for label in dropped):,} {what}.")
    return {label: name for label, name in changes.items() if name != label}


def relabelled(split: Split, changes: Changes) -> Split:
    """Apply the changes. A language with no example left is left out."""
    changed = defaultdict(list)
    for code, examples in split.items():
        for texts, old in examples:
            new = tuple(name for label in old if (name := changes.get(label, label)) is not None)
            if new:
                changed[code].append(Example(texts, new))
    return dict(changed)


def are_scores(labels: Collection[str]) -> bool:
    """Tell whether the labels are numbers with fractions among them, and more than two."""
    if len(labels) <= 2 or not all(map(NUMBER.fullmatch, labels)):
        return False
    return not all(float(label).is_integer() for label in labels)


def task_of(kind: TaskKind, trained: Counter[str], others: Sequence[Split], class_names: Sequence[str]) -> Task:
    """Return the task with its labels: in the order that the files give them, else by value, else by spelling."""
    if kind == "regression":
        for label in trained + labels_in(*others):
            if not NUMBER.fullmatch(label):
                raise UserError(f"The task is regression, and its label {quoted(label)} is no number such as 3.5.")
        return Task(kind, ("score",))
    if kind == "classification" and not 2 <= len(trained) <= MAX_LABELS:
        raise UserError(
            f"The training examples have {len(trained):,} labels, such as {quoted(min(trained))}. Check "
            "task.columns.label. If they are scores, set task.kind=regression."
        )
    if trained.keys() <= set(class_names):
        return Task(kind, tuple(class_names))
    if all(map(NUMBER.fullmatch, trained)):
        return Task(kind, tuple(sorted(trained, key=float)))
    return Task(kind, tuple(sorted(trained)))


def doubt_about_classes(labels: Collection[str]) -> str | None:
    """Return why labels that were taken for classes seem to be something else, if they do."""
    if lists := list(filter(_WRITTEN_LIST.fullmatch, labels)):
        return f"The label {quoted(lists[0])} is a list. A text can have only one label."
    with_comma = list(filter(_DECIMAL_COMMA.fullmatch, labels))
    if with_comma and all(NUMBER.fullmatch(label.replace(",", ".")) for label in labels):
        return f"Labels such as {quoted(with_comma[0])} could be scores with a decimal comma, for task.kind=regression."
    if OUTSIDE in labels and all(map(is_entity_tag, labels)) and any(map(entity_type, labels)):
        return (
            f"The labels {some_of(list(map(quoted, labels)), 3)} are the tags of words. Give a row a list of words and "
            "one of tags, or save a word and its tag on each line, with a blank line after each sentence."
        )
    return None


def _merged_twins(counts: Counter[str], kept_apart: Collection[str], notes: list[str]) -> Mapping[str, str]:
    """Map labels that differ only in case, composition, number format or a full stop to the commonest."""
    groups = defaultdict(list)
    for label in counts:
        if label not in kept_apart:
            groups[_essence(label)].append(label)
    merged: dict[str, str] = {}
    for group in groups.values():
        if len(group) > 1:
            usual = max(group, key=lambda label: (is_entity_tag(label), counts[label]))
            merged |= dict.fromkeys(group, usual)
            notes.append(f"The labels {', '.join(map(ascii, group))} are read as one: {quoted(usual)}.")
    return merged


def _essence(label: str) -> str | Decimal:
    plain = " ".join(unicodedata.normalize("NFKC", label.casefold()).split())
    if NUMBER.fullmatch(plain) and len(plain) < _LONGEST_NUMBER:
        return Decimal(plain)
    return plain.removesuffix(".") if plain[:1].isalpha() else plain
