"""A task's examples, by split and language."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xlm_models.config import Task
from xlm_models.errors import UserError
from xlm_platform.languages.codes import absent, chosen, matching
from xlm_platform.output.console import note
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.storage.cache import key_of
from xlm_platform.tasks.find import SPLITS, SplitFile, find_task_files
from xlm_platform.tasks.formats import Example, TaskFile, read_task_file
from xlm_platform.tasks.metrics import metrics_for

MAX_FILE_BYTES = 1 << 31  # A task is held in memory. All of MultiNLI is a quarter of this.
MAX_LABELS = 10_000
_MOST_SHARED, _SHORTEST_COPY = 0.2, 40  # Published sets share a few short texts between their splits.

Split = dict[str, list[Example]]


@dataclass(frozen=True)
class Dataset:
    task: Task
    metric: str
    source: str
    train: Split
    dev: Split
    test: Split

    @functools.cached_property
    def digest(self) -> str:
        splits = (self.train, self.dev, self.test)
        return key_of([{code: [(e.texts, e.labels) for e in own] for code, own in split.items()} for split in splits])


def load_dataset(settings: TaskData) -> Dataset:
    """With no dev file, a tenth of the training examples serve. With no test files, dev serves as the test."""
    (train, dev, test), first = _read(settings)
    source = matching(settings.source or "en", train) or (min(train) if len(train) == 1 and not settings.source else "")
    if not source:
        found = f"There are some in {', '.join(train)}: set task.source." if train else "Name their file in task.train."
        raise UserError(f"The task has no training examples in {settings.source or 'English'}. {found}")
    if settings.score_on == "dev":
        test = dev
    elif not test:
        note("With no labelled test files, the dev files are the test, and dev is cut from the training examples.")
        dev, test = {}, dev
    if (missing := absent(settings.languages, test)) or not test:
        raise UserError(f"The task has no labelled test or dev examples{f' in {missing[0]}' if test else ''}.")
    if settings.languages:  # The source language stays, since the gap is measured from it.
        train, test = ({c: own[c] for c in chosen([source, *settings.languages], own)} for own in (train, test))

    train = {source: train[source]} if settings.protocol == "cross-lingual" else train
    if settings.protocol != "cross-lingual" and (untranslated := [code for code in test if not matching(code, train)]):
        raise UserError(
            f"{settings.protocol} needs training examples in {', '.join(untranslated[:5])}. "
            "Add them, or set task.languages."
        )
    task = _task(settings.kind or first.kind, train, [dev, test])
    dev = {code: dev.get(matching(code, dev) or code, []) for code in train}
    for code in (code for code in train if not dev[code]):
        train[code], dev[code] = _cut_dev(train[code])
    if (metric := settings.metric or first.metric or metrics_for(task)[0]) not in metrics_for(task):
        raise UserError(f"task.metric is {metric}, and this task has {', '.join(metrics_for(task))}.")
    _refuse_overlap([train] if settings.score_on == "dev" else [train, dev], test)
    limits = (settings.max_train, settings.max_test, settings.max_test)
    return Dataset(
        task,
        metric,
        source,
        *({c: sample(own, n) for c, own in s.items()} for s, n in zip((train, dev, test), limits, strict=True)),
    )


def sample(items: Sequence[Example], most: int | None) -> list[Example]:
    """Always the same places, so parallel files stay parallel."""
    return [items[index] for index in np.sort(np.random.default_rng(0).permutation(len(items))[:most])]


def _cut_dev(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    if len(examples) < 2:
        raise UserError("One training example is too few to cut a dev set from. Add more, or a dev file.")
    count = min(2000, math.ceil(len(examples) / 10))
    dev = set(np.random.default_rng(1).permutation(len(examples))[:count].tolist())
    train = [one for index, one in enumerate(examples) if index not in dev]
    return train, [examples[index] for index in sorted(dev)]


def _task(kind: str, train: Split, others: Sequence[Split]) -> Task:
    labels = sorted({label for own in train.values() for example in own for label in example.labels})
    later = {label: code for split in others for code, own in split.items() for one in own for label in one.labels}
    if kind == "regression":
        if wrong := [
            label for label in [*labels, *later] if not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE]-?\d+)?", label)
        ]:
            raise UserError(f"The task is regression, and its label {wrong[0]!r} is no number such as 3.5.")
        return Task("regression", ("score",))
    if kind == "tagging":
        return Task("tagging", tuple(labels))
    if not 2 <= len(labels) <= MAX_LABELS or (
        len(labels) > 10 and all(re.fullmatch(r"-?\d*\.\d+|-?\d+", x) for x in labels) and "." in "".join(labels)
    ):
        raise UserError(
            f"The training examples have {len(labels):,} labels, such as {labels[0]!r}. "
            "If they are scores, set task.kind=regression."
        )
    if unseen := sorted(later.keys() - set(labels)):
        raise UserError(
            f"The dev or test examples in {later[unseen[0]]} have the label {unseen[0]!r}, and the training examples "
            f"only {', '.join(labels[:10])}."
        )
    return Task("classification", tuple(labels))


def _read(settings: TaskData) -> tuple[list[Split], TaskFile]:
    """The splits, and the first training file for what it says of the task."""
    splits: dict[str, Split] = {name: defaultdict(list) for name in SPLITS}
    first: tuple[SplitFile, TaskFile] | None = None
    for found in find_task_files(settings):
        if found.file.size > MAX_FILE_BYTES:
            raise UserError(f"{found.file.location} is over {MAX_FILE_BYTES >> 30} GiB. Split it, or take a part.")
        read = read_task_file(
            found.file.location, settings.kind, first[1].texts if first and found.split == "test" else None
        )
        if not read.examples:
            continue
        if found.language and len({example.language for example in read.examples}) > 1:
            note(f"Not read, since it holds translations into {found.language}: {found.file.location}")
            continue
        first = first or (found, read)
        if (read.kind, read.texts) != (first[1].kind, first[1].texts):
            raise UserError(
                f"{first[0].file.location} and {found.file.location} are not of the same task. "
                "Point at one task's files."
            )
        for example in read.examples:
            code = example.language or found.language or settings.source or "en"
            splits[found.split][f"{code} {found.part}".strip()].append(example)
    return [dict(sorted(own.items())) for own in splits.values()], first[1] if first else TaskFile()


def _refuse_overlap(used: Sequence[Split], test: Split) -> None:
    seen = {example.texts for split in used for own in split.values() for example in own}
    for code, own in test.items():
        shared = sum(one.texts in seen for one in own if sum(map(len, one.texts)) > _SHORTEST_COPY)
        if shared > _MOST_SHARED * len(own):
            raise UserError(
                f"{shared:,} of the {len(own):,} test examples in {code} are also in train or dev. "
                "Keep the splits apart."
            )
