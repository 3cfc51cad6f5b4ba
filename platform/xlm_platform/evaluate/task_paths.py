"""Which split and language each of a task's files holds, by its path."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xlm_models.errors import UserError
from xlm_platform.corpus.codes import as_code, is_surely_a_code, matching
from xlm_platform.corpus.formats import uncompressed
from xlm_platform.corpus.layouts import is_beside_the_corpus
from xlm_platform.corpus.listing import Listed, list_files
from xlm_platform.job import Source
from xlm_platform.task_job import TaskData

SPLITS = ("train", "dev", "test")
_WORDS = {"train": "train", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev", "test": "test"}
_SPLIT = re.compile(rf"(?:^|[-_.])({'|'.join(_WORDS)})(?=$|[-_.])")
_SUFFIXES = ("tsv", "conllu", "conll", "txt", "jsonl", "csv", "bio", "")  # Of one file in several, the first is read.
_TREEBANK = re.compile(r"([a-z]{2,3})_(\w+)-ud-")


@dataclass(frozen=True)
class Found:
    file: Listed
    split: str
    language: str | None  # None: what its records say, or else the source language.
    part: str = ""  # What sets it apart from the language's other test sets.


def find_task_files(settings: TaskData) -> list[Found]:
    """In the order of the splits. task.train, dev and test replace that split of task.data, and keep their files."""
    given = [one for key in SPLITS for source in getattr(settings, key) for one in _in(source, key)]
    taken = {one.file.location.name for one in given}
    rest = [one for source in settings.data for one in _in(source, "data") if not getattr(settings, one.split)]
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


def _in(source: Source, key: str) -> list[Found]:
    listed = [file for file in list_files(source.path, f"task.{key}") if not is_beside_the_corpus(file)]
    folders, paths = _language_folders(listed), {file.location.path for file in listed}
    ranked: dict[tuple[str, str | None, str], list[tuple[tuple[int, bool, int], Found]]] = defaultdict(list)
    for file in listed:
        name = uncompressed(file.location.base_name)
        stem, _, suffix = name.rpartition(".") if "." in name else (name, "", "")
        before, word, after = _SPLIT.split(stem, 1) if _SPLIT.search(stem) else (stem, "", "")
        split = _WORDS.get(word) if key == "data" else key if file.matched or _WORDS.get(word) == key else None
        if not split or not (suffix in _SUFFIXES or file.named):
            continue
        folder, treebank = file.location.path.split("/")[-2], _TREEBANK.match(stem)
        by_folder = folder if folder in folders or is_surely_a_code(folder) else None
        beside_plain = file.location.path.replace(after, "") in paths  # As dev_ids.tsv is beside dev.tsv.
        by_name = as_code(after[1:]) if is_surely_a_code(after[1:]) or not (beside_plain and after[:1] == "_") else None
        language = source.language or (treebank and treebank[1]) or by_name or by_folder
        language = language or (before if is_surely_a_code(before) else None)
        part = treebank[2] if treebank else "mismatched" * ("mismatched" in stem)
        rank = (len(file.folders), stem != word, _SUFFIXES.index(suffix) if suffix in _SUFFIXES else 0)
        ranked[split, language, part].append(
            ((0, False, 0) if file.matched else rank, Found(file, split, language, part))
        )
    if not ranked:
        raise UserError(
            f"task.{key} found no files in {source.path} named like train.tsv, dev-sw.tsv or en_ewt-ud-test.conllu."
        )
    # GLUE's folders also hold the originals, deeper down or under longer names.
    return [one for own in ranked.values() for rank, one in own if rank == min(rank for rank, _ in own)]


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
