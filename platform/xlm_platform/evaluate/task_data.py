"""A task's examples, by split and language."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xlm_models.config import Task
from xlm_models.errors import UserError
from xlm_platform.console import note
from xlm_platform.corpus.formats import uncompressed
from xlm_platform.corpus.layouts import as_code, is_beside_the_corpus
from xlm_platform.corpus.listing import Listed, list_files
from xlm_platform.evaluate.codes import matching
from xlm_platform.evaluate.metrics import metrics_for
from xlm_platform.evaluate.task_formats import Example, read_task_file
from xlm_platform.task_job import TaskData

MAX_FILE_BYTES = 1 << 31  # A task is held in memory. All of MultiNLI is a quarter of this.
MAX_LABELS = 10_000
_SPLITS = {"train": "train", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev", "test": "test"}
_SPLIT = re.compile(rf"(?:^|[-_.])({'|'.join(_SPLITS)})(?=$|[-_.])")
_SUFFIXES = ("tsv", "conllu", "conll", "txt", "jsonl", "csv", "bio", "")  # Of one file in several, the first is read.

Split = dict[str, list[Example]]


@dataclass(frozen=True)
class Dataset:
    task: Task
    metric: str
    source: str
    train: Split
    dev: Split
    test: Split


def load_dataset(settings: TaskData) -> Dataset:
    """With no dev file, a tenth of the training examples serve. With no test files, dev serves as the test."""
    splits: dict[str, Split] = {name: defaultdict(list) for name in ("train", "dev", "test")}
    kinds, metric = {}, None
    for file, split, language in _files(settings):
        if (read := read_task_file(file.location, settings.kind)).examples:
            kinds[read.kind if read.kind == "tagging" else len(read.examples[0].texts), read.kind] = file
            metric = metric or read.metric
        for example in read.examples:
            if _is_wanted(code := example.language or language, split, settings):
                splits[split][code].append(example)
    if len(kinds) > 1:
        one, other, *_ = kinds.values()
        raise UserError(f"{one.location} and {other.location} are not of the same task. Point at one task's files.")
    train, dev, test = (dict(sorted(own.items())) for own in splits.values())
    if not (
        source := matching(settings.source or "en", train)
        or (None if settings.source or len(train) != 1 else min(train))
    ):
        found = f"There are some in {', '.join(train)}: set task.source." if train else "Name their file in task.train."
        raise UserError(f"The task has no training examples in {settings.source or 'English'}. {found}")
    if not test:
        note("With no labelled test files, the dev files are the test, and dev is cut from the training examples.")
        dev, test = {}, dev
    if (missing := [code for code in settings.languages or () if not matching(code, test)]) or not test:
        raise UserError(f"The task has no labelled test or dev examples{f' in {missing[0]}' if test else ''}.")

    train = {source: train[source]} if settings.protocol == "cross-lingual" else train
    if settings.protocol != "cross-lingual" and (untranslated := [code for code in test if not matching(code, train)]):
        raise UserError(
            f"{settings.protocol} needs training examples in {', '.join(untranslated[:5])}. "
            "Add them, or set task.languages."
        )
    task = _task(settings.kind or next(iter(kinds))[1], train, [dev, test])
    dev = {code: dev.get(matching(code, dev) or code, []) for code in train}
    for code in (code for code in train if not dev[code]):
        train[code], dev[code] = _cut_dev(train[code])
    if (metric := settings.metric or metric or metrics_for(task)[0]) not in metrics_for(task):
        raise UserError(f"task.metric is {metric}, and this task has {', '.join(metrics_for(task))}.")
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
    chosen = set(
        np.random.default_rng(1).permutation(len(examples))[: min(2000, math.ceil(len(examples) / 10))].tolist()
    )
    return [one for index, one in enumerate(examples) if index not in chosen], [
        examples[index] for index in sorted(chosen)
    ]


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


def _is_wanted(code: str, split: str, settings: TaskData) -> bool:
    is_source = matching(code, [settings.source or "en"])
    if split != "test" and is_source:
        return True
    return settings.languages is None or matching(code, settings.languages) is not None


def _files(settings: TaskData) -> Iterator[tuple[Listed, str, str]]:
    """Each file with its split and language. task.train, dev and test replace that split of task.data."""
    for key in ("data", "train", "dev", "test"):
        for source in getattr(settings, key):
            found: dict[str, tuple[Listed, str, str]] = {}
            listed = [file for file in list_files(source.path, f"task.{key}") if not is_beside_the_corpus(file)]
            for suffix in _SUFFIXES:
                for file in listed:
                    path = uncompressed(file.location.path)
                    stem, dot, own_suffix = path.rpartition("/")[2].rpartition(".")
                    stem, own_suffix = (stem, own_suffix) if dot else (own_suffix, "")
                    named = _SPLITS[match[1]] if (match := _SPLIT.search(stem)) else None
                    split = named if key == "data" else key if file.matched or named == key else None
                    if split and (own_suffix == suffix or (file.named and not suffix)):
                        language = source.language or _language(stem, path) or settings.source or "en"
                        found.setdefault(
                            path.removesuffix(f".{own_suffix}"),
                            (file, split, language + " mismatched" * ("mismatched" in stem)),
                        )
            if not found:
                raise UserError(
                    f"task.{key} found no files in {source.path} "
                    "named like train.tsv, dev-sw.tsv or en_ewt-ud-test.conllu."
                )
            for file, split, language in found.values():
                if file.size > MAX_FILE_BYTES:
                    raise UserError(f"{file.location} is over {MAX_FILE_BYTES >> 30} GiB. Split it, or take a part.")
                unused = (
                    split == "train"
                    and settings.protocol == "cross-lingual"
                    and key == "data"
                    and _is_other(language, found, settings)
                )
                if not (key == "data" and getattr(settings, split)) and not unused:
                    yield file, split, language


def _is_other(language: str, found: dict[str, tuple[Listed, str, str]], settings: TaskData) -> bool:
    """Whether there is a training file in the source language, and this is not it."""
    source = matching(settings.source or "en", {code for _, split, code in found.values() if split == "train"})
    return source not in (None, language)


def _language(stem: str, path: str) -> str | None:
    if treebank := re.match(r"([a-z]{2,3})_\w+-ud-", stem):
        return treebank[1]
    before, _, after = _SPLIT.split(stem, 1) if _SPLIT.search(stem) else (stem, "", "")
    return as_code(after[1:]) or as_code(path.split("/")[-2]) or as_code(before)
