"""Which split and language each of a task's files holds, by its path."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from xlm_models.errors import UserError
from xlm_platform.corpus.files.layouts import is_beside_the_corpus
from xlm_platform.corpus.files.listing import Listed, list_files
from xlm_platform.languages.codes import as_code, is_surely_a_code, matching
from xlm_platform.settings.base import Source
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.storage.lines import uncompressed

SPLITS = ("train", "dev", "test")
_WORDS = {"train": "train", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev", "test": "test"}
_SPLIT = re.compile(rf"(?:^|[-_.])({'|'.join(_WORDS)})(?=$|[-_.])")
_SUFFIXES = ("tsv", "conllu", "conll", "txt", "jsonl", "csv", "bio", "")  # Of one file in several, the first is read.
_TREEBANK = re.compile(r"([a-z]{2,3})_(\w+)-ud-")


@dataclass(frozen=True)
class SplitFile:
    file: Listed
    split: str
    language: str | None  # None: what its records say, or else the source language.
    part: str = ""  # What sets it apart from the language's other test sets.


def find_task_files(settings: TaskData) -> list[SplitFile]:
    """In the order of the splits. task.train, dev and test replace that split of task.data, and keep their files."""
    given = [one for key in SPLITS for source in getattr(settings, key) for one in _files_of(source, key)]
    taken = {one.file.location.name for one in given}
    rest = [one for source in settings.data for one in _files_of(source, "data") if not getattr(settings, one.split)]
    files = given + [one for one in rest if one.file.location.name not in taken]
    if settings.protocol == "cross-lingual":  # The translations of a training set can be gigabytes.
        source = matching(
            settings.source or "en", {one.language for one in files if one.split == "train" and one.language}
        )
        files = [one for one in files if one.split != "train" or not source or one.language in (None, source)]
    # A language's main treebank goes by the bare code: the one with a training file, or else the first.
    main = {
        one.language: one.part for one in sorted(files, key=lambda one: (one.split != "train", one.part), reverse=True)
    }
    files = [
        replace(one, part="")
        if one.split == "train" or (one.part == main[one.language] and one.part != "mismatched")
        else one
        for one in files
    ]
    return sorted(files, key=lambda one: SPLITS.index(one.split))


class _Name(NamedTuple):
    """As in `multinli` `train` `.sw` `tsv`."""

    stem: str
    before: str
    word: str  # The split's, if there is one.
    after: str
    suffix: str

    @classmethod
    def of(cls, file: Listed) -> "_Name":
        name = uncompressed(file.location.base_name)
        stem, _, suffix = name.rpartition(".") if "." in name else (name, "", "")
        before, word, after = _SPLIT.split(stem, 1) if _SPLIT.search(stem) else (stem, "", "")
        return cls(stem, before, word, after, suffix)


def _files_of(source: Source, key: str) -> list[SplitFile]:
    """`key` is the setting that names the source: `data`, or a split."""
    listed = [file for file in list_files(source.path, f"task.{key}") if not is_beside_the_corpus(file)]
    folders, paths = _language_folders(listed), {file.location.path for file in listed}
    rivals: dict[tuple[str, str | None, str], list[SplitFile]] = defaultdict(list)
    for file in listed:
        if split := _split(file, key):
            found = SplitFile(file, split, source.language or _language(file, folders, paths), _part(file))
            rivals[found.split, found.language, found.part].append(found)
    if not rivals:
        raise UserError(
            f"task.{key} found no files in {source.path} named like train.tsv, dev-sw.tsv or en_ewt-ud-test.conllu."
        )
    best = {slot: min(map(_rank, own)) for slot, own in rivals.items()}
    return [one for slot, own in rivals.items() for one in own if _rank(one) == best[slot]]


def _split(file: Listed, key: str) -> str | None:
    name = _Name.of(file)
    if not (name.suffix in _SUFFIXES or file.named):
        return None
    named = _WORDS.get(name.word)
    return named if key == "data" else key if file.matched or named == key else None


def _language(file: Listed, language_folders: set[str], paths: set[str]) -> str | None:
    name, folder = _Name.of(file), file.location.path.split("/")[-2]
    if treebank := _TREEBANK.match(name.stem):
        return treebank[1]
    is_variant = name.after[:1] == "_" and file.location.path.replace(name.after, "") in paths  # dev_ids beside dev
    if (code := as_code(name.after[1:])) and (is_surely_a_code(name.after[1:]) or not is_variant):
        return code
    if folder in language_folders or is_surely_a_code(folder):
        return folder
    return name.before if is_surely_a_code(name.before) else None


def _part(file: Listed) -> str:
    stem = _Name.of(file).stem
    return treebank[2] if (treebank := _TREEBANK.match(stem)) else "mismatched" if "mismatched" in stem else ""


def _rank(found: SplitFile) -> tuple[int, bool, int]:
    """Of rival files the lowest are read. GLUE's folders also hold the originals, deeper or under longer names."""
    file, name = found.file, _Name.of(found.file)
    if file.matched:
        return 0, False, 0
    return len(file.folders), name.stem != name.word, _SUFFIXES.index(name.suffix) if name.suffix in _SUFFIXES else 0


def _language_folders(files: Sequence[Listed]) -> set[str]:
    """Where English or another sure code has a folder, the folders beside it are languages too, even zh-min-nan."""
    siblings: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for file in (file for file in files if file.folders):
        siblings[file.folders[:-1]].add(file.folders[-1])
    by_language = [
        own
        for own in siblings.values()
        if "eng" in own or any(map(is_surely_a_code, own)) or (len(own) > 3 and all(map(as_code, own)))
    ]
    return {folder for own in by_language for folder in own}
