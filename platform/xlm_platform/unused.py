"""Prepared data that no run or search uses: finding it, and removing it."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

from pyarrow import fs

from xlm_models.errors import UserError
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.layout import LOGS, PREPARED, PRETRAINING, SEARCH
from xlm_platform.lease import exclusively, is_held
from xlm_platform.search.records import SearchRecord
from xlm_platform.storage import Location
from xlm_platform.train.checkpoint import Checkpoints
from xlm_platform.train.run import RunRecord

_BULK = re.compile(r'"((?:text|tokens|counts|vocabularies)/[0-9a-f]{32}[.\w]*)"')  # How a record names bulk data.


@dataclass(frozen=True)
class UnusedCorpus:
    languages: list[str]
    vocab_size: int
    tokens: int


@dataclass(frozen=True)
class Unused:
    corpora: list[UnusedCorpus]
    bytes: dict[str, int]  # Of text, tokens, counts and vocabularies, with what interrupted attempts left.
    files: int
    removed: bool


def clean(storage: Location, remove: bool) -> Unused:
    if not (cache := Cache.under(storage)).root.is_folder():
        raise UserError(f"{storage} holds no prepared data. Give the job file or its storage folder.")
    with exclusively(cache.root) if remove else nullcontext():  # No command begins to use the data meanwhile.
        if remove:
            _refuse_while_preparing(storage)
        return _sweep(storage, cache, remove)


def _sweep(storage: Location, cache: Cache, remove: bool) -> Unused:
    listed = storage.filesystem.get_file_info(fs.FileSelector(cache.root.path, recursive=True))
    sizes = {info.path.removeprefix(f"{cache.root.path}/"): info.size for info in listed if info.is_file}
    sizes = {path: size for path, size in sizes.items() if "/" in path}  # The others are the lease's.
    records = [path for path in sizes if path.startswith("records/") and path.endswith(".json")]
    named = dict(
        zip(records, cache.at_once(lambda path: set(_BULK.findall(cache.read(path).decode())), records), strict=True)
    )
    corpora = {path: own for path in records if "/Corpus/" in path and (own := (cache.root / path).read_record(Corpus))}
    digests = _digests_in_use(storage)
    used = {bulk for path, corpus in corpora.items() if corpus.digest in digests for bulk in named[path]}
    used |= {bulk for path, own in named.items() if path not in corpora and own & used for bulk in own}  # Made with it.
    stale = [path for path, own in named.items() if own - used]
    unused = [path for path in sizes if not path.startswith("records/") and "/".join(path.split("/")[:2]) not in used]
    if remove:
        for paths in (stale, unused):  # Records first, so that none ever points at nothing.
            cache.at_once(lambda path: (cache.root / path).remove(), paths)
    dropped = {own.digest: own for own in corpora.values() if own.digest not in digests}
    return _summary(dropped.values(), {path: sizes[path] for path in unused}, remove)


def _summary(corpora: Iterable[Corpus], sizes: dict[str, int], removed: bool) -> Unused:
    kinds = Counter[str]()
    for path, size in sizes.items():
        kinds[path.partition("/")[0]] += size
    described = [
        UnusedCorpus(own.codes, own.vocabulary.size, sum(language.train_tokens for language in own.languages.values()))
        for own in corpora
    ]
    return Unused(described, dict(kinds), len(sizes), removed)


def _digests_in_use(storage: Location) -> set[str]:
    digests = set()
    for folder in storage.children():
        if trained := (folder / PRETRAINING).read_record(RunRecord):
            digests.add(trained.corpus_digest)
        if searched := (folder / SEARCH).read_record(SearchRecord):
            digests |= set(searched.digests.values())
    return digests


def _refuse_while_preparing(storage: Location) -> None:
    """A run that has a checkpoint has named its data for good. Any other command may be about to use some."""
    for folder in [*storage.children(), *(storage / LOGS).children()]:
        if folder.base_name != PREPARED and folder.is_folder() and not Checkpoints.of(folder).any() and is_held(folder):
            raise UserError(f"A command is at work in {folder}, and may need this data. Clean up when it has ended.")
