"""What was read of a task: the result of `xlm plan` on a fine-tuning job, and the same in brief."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.output.console import note, some_of
from xlm_platform.output.quoting import escaped, shown
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.tasks.dataset import Dataset, dataset_of
from xlm_platform.tasks.examples import Example, labels_in
from xlm_platform.tasks.find import SPLITS, SplitFile
from xlm_platform.tasks.formats import read_task_file
from xlm_platform.tasks.splits import Splits, columns_for, read_splits

_MOST_COUNTED_BYTES = 1 << 25  # Of the files that the job does not use.


@dataclass(frozen=True)
class FileRows:
    """One file's examples in one language."""

    path: str
    split: str
    language: str | None
    rows: int | None  # None for a file that the job does not use, and that was too large or unfit to count.
    used: bool


@dataclass(frozen=True)
class ShownExample:
    texts: list[str]
    labels: list[str]


@dataclass(frozen=True)
class TaskSummary:
    kind: str
    metric: str
    source: str
    columns: dict[str, list[str]]  # Those of the first training file, if it is a table.
    labels: dict[str, int]  # Training rows, or for tagging words, in the order of the model's outputs.
    languages: dict[str, dict[str, int]]  # The rows that the job uses, by split.
    files: list[FileRows]
    examples: list[ShownExample]
    notes: list[str]
    objections: list[str]  # `xlm finetune` refuses the job until these are settled.


def summarise_task(settings: TaskData) -> TaskSummary:
    """Read a task and describe it, with the files that the job leaves unused."""
    splits = read_splits(settings)
    dataset = dataset_of(splits, settings)
    if dataset.findings.faults:
        raise UserError(dataset.findings.faults[0])
    files = [*_read_files(splits, dataset), *_unneeded_files(splits, settings)]
    return _plan(splits, dataset, files)


def read_and_tell(settings: TaskData) -> Dataset:
    """Read a task, and say in brief what was read. The caller is to `check` it."""
    splits = read_splits(settings)
    dataset = dataset_of(splits, settings)
    for line in _brief(_plan(splits, dataset, list(_read_files(splits, dataset)))):
        note(line)
    return dataset


def example_line(example: ShownExample, kind: str) -> str:
    """Write an example on one line that is fit for a terminal."""
    if kind == "tagging":
        return shown(" ".join(f"{word}/{tag}" for word, tag in zip(example.texts, example.labels, strict=True)))
    return f"{' | '.join(map(shown, example.texts))} -> {shown(example.labels[0])}"


def _plan(splits: Splits, dataset: Dataset, files: list[FileRows]) -> TaskSummary:
    by_split = dict(zip(SPLITS, (dataset.train, dataset.dev, dataset.test), strict=True))
    counts = labels_in(dataset.train)
    if dataset.task.kind == "regression":
        counts = Counter(dict.fromkeys(dataset.task.labels, counts.total()))
    codes = sorted({code for split in by_split.values() for code in split})
    return TaskSummary(
        kind=dataset.task.kind,
        metric=dataset.metric,
        source=dataset.source,
        columns=_columns(splits),
        labels={label: counts[label] for label in dataset.task.labels},
        languages={code: {name: len(split.get(code, ())) for name, split in by_split.items()} for code in codes},
        files=sorted(files, key=lambda file: (SPLITS.index(file.split), file.path)),
        examples=[ShownExample(list(texts), list(labels)) for texts, labels in _two(dataset.train[dataset.source])],
        notes=dataset.findings.notes,
        objections=dataset.findings.objections,
    )


def _columns(splits: Splits) -> dict[str, list[str]]:
    used = splits.first.columns if splits.first else None
    if used is None:
        return {}
    columns = {"text": list(used.texts)}
    if used.label:
        columns["label"] = [used.label]
    if used.language:
        columns["language"] = [used.language]
    return columns


def _two(examples: list[Example]) -> list[Example]:
    """Return the first example, and the next one with other labels."""
    others = (example for example in examples if example.labels != examples[0].labels)
    return [examples[0], next(others, examples[-1])][: len(examples)]


def _read_files(splits: Splits, dataset: Dataset) -> Iterator[FileRows]:
    used = {
        id(example.texts)
        for split in (dataset.dev, dataset.test)
        for examples in split.values()
        for example in examples
    }
    for split, by_language in splits.parts.items():
        for code, parts in by_language.items():
            for part in parts:
                if split == "train":
                    is_used = code in dataset.train
                else:
                    is_used = any(id(example.texts) in used for example in part.examples)
                yield FileRows(part.found.location.name, split, code, len(part.examples), is_used)
    for file in splits.files:
        if not file.content.by_language:
            yield FileRows(file.found.location.name, file.found.split, file.found.language, 0, used=False)


def _unneeded_files(splits: Splits, settings: TaskData) -> Iterator[FileRows]:
    is_quick = sum(found.file.size for found in splits.not_needed) <= _MOST_COUNTED_BYTES
    for found in splits.not_needed:
        rows = _count(found, splits, settings) if is_quick else None
        yield FileRows(found.location.name, found.split, found.language, rows, used=False)


def _count(found: SplitFile, splits: Splits, settings: TaskData) -> int | None:
    try:
        content = read_task_file(found.location, settings.kind, columns_for(found, settings), splits.first, True)
    except UserError:
        return None
    return len(content.examples)


def _brief(plan: TaskSummary) -> Iterator[str]:
    used = len({file.path for file in plan.files if file.used})
    yield f"Read {used:,} files: {plan.kind}, scored by {plan.metric}. `xlm plan` on a fine-tuning job lists them."
    for split in SPLITS:
        sizes = [f"{code} {rows[split]:,}" for code, rows in plan.languages.items() if rows[split]]
        yield f"  {split:7}{some_of(sizes)}"
    yield f"  labels {escaped(some_of([f'{label} {count:,}' for label, count in plan.labels.items()]))}"
    for example in plan.examples:
        yield f"  as in  {example_line(example, plan.kind)}"
    yield from map(escaped, plan.notes)
