"""A task's files, each with the split and the language that its path gives."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xlm_models.errors import UserError
from xlm_platform.corpus.files.listing import Listed, list_files
from xlm_platform.corpus.files.meaning import Evidence, Meaning, is_beside_the_data, meanings
from xlm_platform.corpus.files.names import file_name
from xlm_platform.languages.codes import check_code, is_surely_a_code
from xlm_platform.output.quoting import shown
from xlm_platform.settings.base import Source
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.storage.location import Location
from xlm_platform.tables.formats import RECORD_SUFFIXES

SPLITS = ("train", "dev", "test")
# Of one file in several formats, the first is read.
SUFFIXES = ("tsv", "conllu", "conll", "txt", "jsonl", "csv", "bio", "", *RECORD_SUFFIXES, "iob", "iob2", "bmes")
_DESCRIPTIONS = ("dataset_info", "dataset_infos", "dataset_dict", "state", "labels")


@dataclass(frozen=True)
class SplitFile:
    file: Listed
    meaning: Meaning
    source: Source
    split: str
    language: str | None  # None: what its records say, or else the source language.
    subset: str  # What sets it apart from the language's other test sets.
    is_listed: bool  # The user chose this very file for its split, so it adds to the others.

    @property
    def location(self) -> Location:
        return self.file.location

    @property
    def is_surely_its_language(self) -> bool:
        return self.meaning.evidence >= Evidence.AMONG_CODES


@dataclass(frozen=True)
class TaskFiles:
    files: list[SplitFile]  # In the order of the splits.
    passed_over: dict[str, str]  # Files that are named like a split and are not read, with the reason.


def find_task_files(settings: TaskData) -> TaskFiles:
    """List the files. task.train, dev and test replace that split of task.data, and keep their files to themselves."""
    passed_over: dict[str, str] = {}
    files = [
        found for key in SPLITS for source in getattr(settings, key) for found in _files_of(source, key, passed_over)
    ]
    taken = {found.location.name for found in files}
    for source in settings.data:
        for found in _files_of(source, "data", passed_over):
            if not getattr(settings, found.split) and found.location.name not in taken:
                files.append(found)
    files = [_named_by_its_folder(found, files) for found in files]
    if settings.source and _have_one_doubtful_language(files):
        files = [replace(found, language=None) for found in files]
    return TaskFiles(sorted(_with_main_subsets(files), key=lambda found: SPLITS.index(found.split)), passed_over)


def _files_of(source: Source, key: str, passed_over: dict[str, str]) -> list[SplitFile]:
    """List one source's files. `key` is the setting that names it: `data`, or a split."""
    described = _readable_files(source, key)
    names_splits = any(meaning.split for _, meaning in described)
    files = []
    for file, meaning in described:
        is_chosen = key != "data" and (file.matched or not names_splits)
        split = key if is_chosen else meaning.split
        if split in SPLITS and key in ("data", split):
            language = _language(file, meaning, source)
            files.append(SplitFile(file, meaning, source, split, language, meaning.subset, is_chosen and file.matched))
        elif split == "eval":
            passed_over[file.location.name] = "it could be dev or test: name it in task.dev or task.test"
    if not files:
        raise UserError(
            f"task.{key} found no files in {shown(source.path)} named like train.tsv, dev-sw.tsv or "
            "sw/test-00000-of-00001.parquet. task.train, task.dev and task.test take files of any name."
        )
    return _without_originals(files, passed_over)


def _readable_files(source: Source, key: str) -> list[tuple[Listed, Meaning]]:
    listed = list_files(source.path, f"task.{key}")
    readable = [file for file in listed if _is_readable(file) and not is_beside_the_data(file)]
    return list(zip(readable, meanings(readable), strict=True))


def _language(file: Listed, meaning: Meaning, source: Source) -> str | None:
    language = source.language or meaning.language or meaning.above
    return language and check_code(language, f"The path of {file.location}")


def _is_readable(file: Listed) -> bool:
    name = file_name(file.location.base_name)
    return file.named or (name.suffix.lower() in SUFFIXES and name.stem not in _DESCRIPTIONS)


def _without_originals(files: Sequence[SplitFile], passed_over: dict[str, str]) -> list[SplitFile]:
    """Leave out what a task's files were made from, which GLUE keeps in subfolders or under other suffixes."""
    plain_suffixes = defaultdict(set)  # Of the files that are called just train, dev or test.
    for found in files:
        if not found.meaning.name.stem:
            plain_suffixes[found.file.folders, found.split, found.language].add(found.meaning.name.suffix)
    settled_splits = _splits_at_the_top(files)
    kept = []
    for found in files:
        beside = plain_suffixes.get((found.file.folders, found.split, found.language))
        has_another_suffix = beside and found.meaning.name.stem and found.meaning.name.suffix not in beside
        is_below = found.split in settled_splits and _is_in_a_subfolder_of_no_language(found)
        if (is_below or has_another_suffix) and not found.file.matched:
            passed_over[found.location.name] = f"a file with a plainer path holds {found.split}"
        else:
            kept.append(found)
    return kept


def _splits_at_the_top(files: Sequence[SplitFile]) -> set[str]:
    """Return the splits that lie in the task's own folder, if a file called just train does."""
    at_the_top = [found for found in files if not found.file.folders]
    has_plain_train = any(found.split == "train" and not found.meaning.name.stem for found in at_the_top)
    return {found.split for found in at_the_top} if has_plain_train else set()


def _is_in_a_subfolder_of_no_language(found: SplitFile) -> bool:
    is_named_by_its_folder = found.file.folders == (found.language,)
    return bool(found.file.folders) and not (found.is_surely_its_language or is_named_by_its_folder)


def _named_by_its_folder(found: SplitFile, files: Sequence[SplitFile]) -> SplitFile:
    """Apply the rule of siblings across sources, as in `task.test: [javanese/test.csv, balinese/test.csv]`."""
    if found.language or found.file.folders:
        return found
    folder = found.location.parent
    for other in files:
        other_folder = other.location.parent
        is_sibling = other_folder.path != folder.path and other_folder.parent.path == folder.parent.path
        is_a_language = other.language == other_folder.base_name
        is_scored_too = other.split == found.split == "test" and not other.language
        if is_sibling and (is_a_language or is_scored_too) and other.meaning.name.stem == found.meaning.name.stem:
            return replace(found, language=check_code(folder.base_name, f"The path of {found.location}"))
    return found


def _have_one_doubtful_language(files: Sequence[SplitFile]) -> bool:
    """Tell whether all files have one language, which is only a guess from three letters."""
    languages = {found.language for found in files}
    is_doubtful = all(found.meaning.evidence <= Evidence.LONE and not found.source.language for found in files)
    return is_doubtful and len(languages) == 1 and not is_surely_a_code(languages.pop())


def _with_main_subsets(files: Sequence[SplitFile]) -> list[SplitFile]:
    """Let each language's main treebank go by the bare code: the one with a training file, or else the first."""
    subsets = defaultdict(list)
    for found in files:
        subsets[found.language].append((found.split != "train", found.subset))
    main = {language: min(candidates)[1] for language, candidates in subsets.items()}

    def is_main(found: SplitFile) -> bool:
        return found.split == "train" or found.subset == main[found.language] != "mismatched"

    return [replace(found, subset="") if is_main(found) else found for found in files]
