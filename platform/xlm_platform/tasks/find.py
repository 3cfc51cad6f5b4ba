"""A task's files, each with the split and the language that its path gives."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xlm_models.errors import UserError
from xlm_platform.corpus.files.listing import Listed, list_files
from xlm_platform.corpus.files.meaning import Evidence, Meaning, is_beside_the_data, meanings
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
    listed = [file for file in list_files(source.path, f"task.{key}") if not is_beside_the_data(file)]
    readable = [file for file, meaning in zip(listed, meanings(listed), strict=True) if _is_readable(file, meaning)]
    described = list(zip(readable, meanings(readable), strict=True))
    names_splits = any(meaning.split for _, meaning in described)
    files = []
    for file, meaning in described:
        is_chosen = key != "data" and (file.matched or not names_splits)
        split = key if is_chosen else meaning.split
        if split in SPLITS and key in ("data", split):
            language = source.language or meaning.language or meaning.above
            check_code(language or "", f"The path of {file.location}")
            files.append(SplitFile(file, meaning, source, split, language, meaning.subset, is_chosen and file.matched))
        elif split == "eval":
            passed_over[file.location.name] = "it could be dev or test: name it in task.dev or task.test"
    if not files:
        raise UserError(
            f"task.{key} found no files in {shown(source.path)} named like train.tsv, dev-sw.tsv or "
            "sw/test-00000-of-00001.parquet. task.train, task.dev and task.test take files of any name."
        )
    return _without_originals(files, passed_over)


def _is_readable(file: Listed, meaning: Meaning) -> bool:
    return file.named or (meaning.name.suffix.lower() in SUFFIXES and meaning.name.stem not in _DESCRIPTIONS)


def _without_originals(files: Sequence[SplitFile], passed_over: dict[str, str]) -> list[SplitFile]:
    """Leave out what a task's files were made from, which GLUE keeps in subfolders or under other suffixes."""
    plain = [found for found in files if not found.meaning.name.stem]
    plain_slots = {(found.file.folders, found.split, found.language) for found in plain}
    plain_suffixes = {found.meaning.name.suffix for found in plain}
    is_all_at_the_top = any(found.split == "train" and not found.file.folders for found in plain)
    splits_at_the_top = {found.split for found in files if not found.file.folders}
    kept = []
    for found in files:
        is_deeper = is_all_at_the_top and found.file.folders and found.split in splits_at_the_top
        is_beside = (found.file.folders, found.split, found.language) in plain_slots
        is_of_another_kind = is_beside and found.meaning.name.suffix not in plain_suffixes
        if not found.file.matched and ((is_deeper and not found.is_surely_its_language) or is_of_another_kind):
            passed_over[found.location.name] = f"a file with a plainer path holds {found.split}"
        else:
            kept.append(found)
    return kept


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
