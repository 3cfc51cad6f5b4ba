"""Read a task's files, and sort their examples by split and language."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from xlm_models.errors import UserError
from xlm_platform.languages.codes import absent, base_language, chosen, matching, twins
from xlm_platform.output.console import some_of
from xlm_platform.output.quoting import quoted
from xlm_platform.settings.finetuning import Columns, TaskData
from xlm_platform.tasks.examples import Split, TaskFile, labels_in
from xlm_platform.tasks.find import SPLITS, SplitFile, find_task_files
from xlm_platform.tasks.formats import read_task_file
from xlm_platform.tasks.read_table import NO_LABEL
from xlm_platform.tasks.rivals import Part, without_rivals

MAX_FILE_BYTES = 1 << 31  # A task is held in memory. All of MultiNLI is a quarter of this.
DEFAULT_SOURCE = "en"
_UNNAMED = ""


@dataclass(frozen=True)
class ReadFile:
    found: SplitFile
    content: TaskFile


@dataclass
class Splits:
    """What a task's files hold."""

    parts: dict[str, dict[str, list[Part]]] = field(default_factory=dict)  # By split and language.
    files: list[ReadFile] = field(default_factory=list)  # The first is a training file, if there is any.
    not_needed: list[SplitFile] = field(default_factory=list)  # Files of languages that the job does not use.
    passed_over: dict[str, str] = field(default_factory=dict)  # With the reason.
    notes: list[str] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)  # What the user has to decide.

    @property
    def first(self) -> TaskFile | None:
        return next((file.content for file in self.files if file.content.by_language), None)

    def examples(self, split: str) -> Split:
        by_language = sorted(self.parts[split].items())
        return {code: [example for part in parts for example in part.examples] for code, parts in by_language}

    def place_of(self, label: str) -> str:
        """Return the file and the line where a label first stands."""
        for file in self.files:
            if label in file.content.first_places:
                return f"{file.found.location}, {file.content.first_places[label]},"
        return "task.rename_labels"


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the search for cycles. Examples have none, and it would go through all of them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def read_splits(settings: TaskData) -> Splits:
    """Read the files that the job needs."""
    listing = find_task_files(settings)
    _check_shards(listing.files)
    splits = Splits(passed_over=listing.passed_over)
    is_needed = _needed(listing.files, settings)
    for found in sorted(
        listing.files, key=lambda found: (SPLITS.index(found.split), _is_variant(found, listing.files))
    ):
        if found.location.name not in is_needed:
            splits.not_needed.append(found)
            continue
        try:
            splits.files.append(ReadFile(found, _read(found, settings, splits)))
        except UserError as error:
            if not _is_variant(found, listing.files):
                raise
            splits.passed_over[found.location.name] = f"it is no file of this task ({error})"
    _sort_by_language(splits, settings)
    return splits


def _check_shards(files: Sequence[SplitFile]) -> None:
    """Refuse a set of shards of which some are missing, unless the user chose them one by one."""
    sets = defaultdict(list)
    for found in files:
        name = found.meaning.name
        if name.shard_count and not found.file.matched:
            sets[found.location.parent.name, found.split, name.stem, name.suffix, name.shard_count].append(found)
    for (*_, count), shards in sets.items():
        if len(shards) < count:
            raise UserError(
                f"{shards[0].location} is one of {count} shards, and {len(shards)} are there. Add the rest."
            )


def _needed(files: Sequence[SplitFile], settings: TaskData) -> set[str]:
    """Return the files that the job uses. The translations of a training set can be gigabytes."""
    codes = {found.language for found in files if found.language}
    trained = {found.language for found in files if found.language and found.split == "train"}
    source = matching(settings.source or DEFAULT_SOURCE, trained)
    wanted = codes
    if source and settings.languages and not absent(settings.languages, codes):
        wanted = set(chosen([source, *settings.languages], codes))
    wanted_for_training = {source} if source and settings.protocol == "cross-lingual" else wanted

    def is_needed(found: SplitFile) -> bool:
        return found.language is None or found.language in (wanted_for_training if found.split == "train" else wanted)

    return {found.location.name for found in filter(is_needed, files)}


def _is_variant(found: SplitFile, files: Sequence[SplitFile]) -> bool:
    """Tell whether a file has a longer name than another of its split and language, as dev_ids has beside dev."""
    if found.is_listed or found.meaning.subset or found.meaning.language or not found.meaning.name.stem:
        return False
    slot = (found.split, found.language)
    return any((other.split, other.language) == slot and not other.meaning.name.stem for other in files)


def _read(found: SplitFile, settings: TaskData, so_far: Splits) -> TaskFile:
    if found.file.size > MAX_FILE_BYTES:
        raise UserError(f"{found.location} is over {MAX_FILE_BYTES >> 30} GiB. Split it, or take a part.")
    first = so_far.first
    is_test = found.split == "test"
    content = read_task_file(found.location, settings.kind, columns_for(found, settings), first, is_test)
    if content.remarks[NO_LABEL] and not content.by_language and found.split == "train":
        raise UserError(f"{found.location} has no labels. If a column holds them, name it in task.columns.label.")
    if is_test and _is_all_minus_one(content):
        return TaskFile(remarks=Counter({NO_LABEL: len(content.examples)}))
    if first and content.by_language and (content.kind, content.text_count) != (first.kind, first.text_count):
        other = next(file.found for file in so_far.files if file.content is first)
        raise UserError(f"{other.location} and {found.location} are not of the same task. Point at one task's files.")
    return content


def columns_for(found: SplitFile, settings: TaskData) -> Columns:
    """Return task.columns, under what the file's own source says."""
    columns = settings.columns or Columns()
    text = [found.source.text_field] if found.source.text_field else columns.text
    return Columns(text=text, label=columns.label, language=found.source.language_field or columns.language)


def _is_all_minus_one(content: TaskFile) -> bool:
    """Tell Hugging Face's way to write a test set whose labels are secret."""
    return "-1" in content.first_places and labels_in(content.by_language).keys() == {"-1"}


def _sort_by_language(splits: Splits, settings: TaskData) -> None:
    parts: dict[str, dict[str, list[Part]]] = {split: defaultdict(list) for split in SPLITS}
    spellings = _usual_spellings(splits)
    for file in splits.files:
        by_spelling: Split = defaultdict(list)
        for code, examples in _by_language(file, splits, settings).items():
            by_spelling[spellings.get(code, code)] += examples
        for code, examples in by_spelling.items():
            parts[file.found.split][code].append(Part(file.found, examples))
    splits.objections += _doubts_about_test_names(parts)
    _name_the_unnamed(parts, settings, splits.notes)
    for split, by_language in parts.items():
        by_subset = defaultdict(list)
        for code, of_language in by_language.items():
            for part in of_language:
                by_subset[f"{code} {part.found.subset}".strip()].append(part)
        splits.parts[split] = {code: without_rivals(same, code, splits.passed_over) for code, same in by_subset.items()}


def _usual_spellings(splits: Splits) -> dict[str, str]:
    """Map codes such as SW, in a language column, to the spelling that most rows have."""
    rows = Counter[str]()
    for file in splits.files:
        rows.update({code: len(examples) for code, examples in file.content.by_language.items()})
    spellings: dict[str, str] = {}
    for group in twins(rows):
        usual = max(group, key=lambda code: (rows[code], code))
        spellings |= dict.fromkeys(group, usual)
        splits.notes.append(f"The languages {', '.join(map(quoted, group))} are read as one: {usual}.")
    return spellings


def _by_language(file: ReadFile, splits: Splits, settings: TaskData) -> Split:
    """Give a file's examples their language: the source's own setting, else the records', else the path's."""
    found = file.found
    in_records = file.content.by_language
    is_column_asked_for = bool(columns_for(found, settings).language)
    if not in_records or is_column_asked_for:
        return in_records
    if found.source.language or _UNNAMED in in_records:
        return {found.language or _UNNAMED: file.content.examples}
    if not found.is_surely_its_language or len(in_records) == 1:
        return in_records
    others = (other for other in splits.files if other.found.split == found.split and not other.found.language)
    if any(len(other.content.by_language) > 1 for other in others):
        splits.passed_over[found.location.name] = f"it holds translations into {found.language}"
        return {}
    raise UserError(
        f"The path of {found.location} says {found.language}, and its rows say {some_of(list(in_records), 5)}. "
        "To follow the rows, set task.columns.language. To follow the path, write {path: PATH, language: CODE}."
    )


def _are_all_other_than_english(codes: Iterable[str]) -> bool:
    named = [base_language(code) for code in codes if code != _UNNAMED]
    return bool(named) and "en" not in named


def _doubts_about_test_names(parts: dict[str, dict[str, list[Part]]]) -> list[str]:
    """Object to a lone test file of no known language that has a word in its name, as test_yoruba beside train."""
    unnamed = parts["test"].get(_UNNAMED, [])
    if len(unnamed) != 1:  # Several are shards, copies or rivals.
        return []
    found = unnamed[0].found
    stem = found.meaning.name.stem
    training_stems = {part.found.meaning.name.stem for part in parts["train"].get(_UNNAMED, ())}
    if not stem.isalpha() or stem in training_stems or found.is_listed or found.meaning.subset:
        return []
    return [
        f"In the name of {found.location}, {stem} may be a language, or the file may be in the training "
        "files' language. Write task.test={path: FILE, language: CODE}."
    ]


def _name_the_unnamed(parts: dict[str, dict[str, list[Part]]], settings: TaskData, notes: list[str]) -> None:
    """Take files that name no language for the source language, unless that would join them to another."""
    unnamed = [part for by_language in parts.values() for part in by_language.get(_UNNAMED, ())]
    if not unnamed:
        return
    source = settings.source or DEFAULT_SOURCE
    is_source_in_doubt = not settings.source and _are_all_other_than_english(parts["train"])
    for by_language in parts.values():
        nameless = by_language.pop(_UNNAMED, None)
        if nameless and (is_source_in_doubt or matching(source, by_language)):
            found = nameless[0].found
            raise UserError(
                f"Nothing tells the language of {found.location}, and other files name theirs. "
                f"Put it into the file's name, or write task.{found.split}={{path: FILE, language: CODE}}."
            )
        if nameless:
            by_language[source] = nameless
    if not settings.source:
        names = some_of(list(dict.fromkeys(part.found.location.base_name for part in unnamed)), 5)
        notes.append(f"Nothing tells the language of {names}, so it is task.source: {source} unless you set it.")
