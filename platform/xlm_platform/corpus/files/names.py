"""Take the name of a file or a folder apart: its split, its shard, its suffix, and the rest."""

import functools
import re
from dataclasses import dataclass

from xlm_platform.storage.lines import uncompressed

_SPLIT_OF_WORD = {
    "train": "train",
    "training": "train",
    "dev": "dev",
    "val": "dev",
    "valid": "dev",
    "validation": "dev",
    "testa": "dev",  # As CoNLL's shared tasks have it.
    "testb": "test",
    "test": "test",
    "testing": "test",
    "devtest": "test",
    "eval": "eval",  # It is no training text, and could be either of the others.
}
_SPLIT = re.compile(
    rf"(?:^|(?<=[-_. ]))(?P<word>(?i:{'|'.join(_SPLIT_OF_WORD)}))"
    r"(?!_[A-Z][a-z]{3}(?![a-z]))"  # dev_Latn is a language.
    r"(?:[-_](?P<subset>(?:mis)?matched))?"
    r"(?:$|[-_. ]|(?=\d+$))"
)
_SHARD_OF_SOME = re.compile(r"[-_.]?(?P<number>\d{1,9})-of-(?P<count>\d{1,9})(-[0-9a-f]{8,})?$")
_SHARD = re.compile(r"(?:^|[-_.])(?:(?:part|shard|chunk)[-_]?)?(?:\d+_)?(?P<number>\d{1,18})$")
_SEPARATORS = "-_. "


@dataclass(frozen=True)
class Name:
    """As in `multinli.train.sw_2.tsv`, whose stem is `multinli.sw`."""

    stem: str  # Without the split, the shard and the suffix.
    pieces: tuple[str, ...]  # What stands before and after the split.
    split: str | None
    subset: str  # `mismatched`, for MultiNLI's second dev and test sets.
    shard: int | None
    shard_count: int | None
    suffix: str  # As it is written, since it may be a language.


@functools.lru_cache(maxsize=1 << 16)
def file_name(name: str) -> Name:
    """Take a file's name apart. In `esp.train` and `swh_Latn.devtest` the split stands in the place of a suffix."""
    whole = uncompressed(name)
    stem, dot, suffix = whole.rpartition(".")
    if not dot or suffix.lower() in _SPLIT_OF_WORD:
        return _taken_apart(whole, "")
    return _taken_apart(stem, suffix)


@functools.lru_cache(maxsize=1 << 16)
def folder_name(name: str) -> Name:
    return _taken_apart(name, "")


def _taken_apart(stem: str, suffix: str) -> Name:
    pieces = [stem]
    split = None
    subset = ""
    if word := _SPLIT.search(stem):
        pieces = [stem[: word.start()], stem[word.end() :]]
        split = _SPLIT_OF_WORD[word["word"].lower()]
        subset = "mismatched" if word["subset"] == "mismatched" else ""
    number = None
    count = None
    last = -1 if pieces[-1] else 0
    pieces[last] = pieces[last].rstrip(_SEPARATORS) if last == 0 else pieces[last]
    if shard := _SHARD_OF_SOME.search(pieces[last]) or _SHARD.search(pieces[last]):
        pieces[last] = pieces[last][: shard.start()]
        number = int(shard["number"])
        count = int(shard["count"]) if shard.re is _SHARD_OF_SOME else None
    filled = tuple(filter(None, (piece.strip(_SEPARATORS) for piece in pieces)))
    return Name("".join(pieces).strip(_SEPARATORS), filled, split, subset, number, count, suffix)
