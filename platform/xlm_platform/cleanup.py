"""Prepared data that no run or search uses: finding it, and removing it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.corpus.prepare import CorpusShortcut
from xlm_platform.corpus.provenance import SourcedCorpus
from xlm_platform.models.checkpoint import Checkpoints
from xlm_platform.models.run_record import RunRecord
from xlm_platform.search.records import SearchRecord
from xlm_platform.storage.cache import RECORDS, Cache, bulk_paths, record_folder
from xlm_platform.storage.layout import CORPORA, CORPUS, LOGS, PREPARED, PRETRAINING, SEARCH
from xlm_platform.storage.lease import hold_lease, is_held
from xlm_platform.storage.location import Location


@dataclass(frozen=True)
class UnusedCorpus:
    languages: list[str]
    vocab_size: int
    tokens: int
    kept_because: str | None = None  # Why it may be the only copy of its text.


@dataclass(frozen=True)
class Unused:
    corpora: list[UnusedCorpus]
    bytes: dict[str, int]  # Of text, tokens, counts and vocabularies, with what interrupted attempts left.
    files: int
    removed: bool
    kept: list[UnusedCorpus]  # No run uses these either, but they cannot be prepared again.


def clean(storage: Location, remove: bool, force: bool = False) -> Unused:
    """Find the prepared data that nothing uses, and delete it if `remove` is set.

    A corpus whose raw text is gone may be the only copy of that text. It is kept, unless `force` is set.
    """
    cache = Cache.under(storage)
    if not cache.root.is_folder():
        raise UserError(f"{storage} holds no prepared data. Give the job file or its storage folder.")
    if not remove:
        return _sweep(storage, cache, remove=False, force=force)
    with hold_lease(cache.root):  # No command begins to use the data meanwhile.
        _refuse_while_preparing(storage)
        return _sweep(storage, cache, remove=True, force=force)


def _sweep(storage: Location, cache: Cache, remove: bool, force: bool) -> Unused:
    """Decide which corpora stay, find the files that none of those needs, and delete them if `remove` is set."""
    corpora = cache.all(Corpus)
    pinned = list(_pinned_corpora(storage))
    digests_in_use = _digests_in_records(storage) | {corpus.digest for corpus in pinned}
    idle = {key: corpus for key, corpus in corpora.items() if corpus.digest not in digests_in_use}
    reasons_to_keep = {} if force else _only_copies(cache, idle)

    dropped: dict[str, Corpus] = {}  # By digest, since several keys may lead to one corpus.
    spared: dict[str, Corpus] = {}
    for corpus in idle.values():
        if corpus.digest in reasons_to_keep:
            spared[corpus.digest] = corpus
        else:
            dropped[corpus.digest] = corpus

    kept = pinned + [corpus for corpus in corpora.values() if corpus.digest not in dropped]
    stale_records, unused_sizes = _unneeded_files(cache, kept)
    if remove:
        _remove_files(cache, stale_records)  # Records go first, so that none ever points at nothing.
        _remove_files(cache, list(unused_sizes))
    return Unused(
        corpora=[_described(corpus) for corpus in dropped.values()],
        bytes=_bytes_by_folder(unused_sizes),
        files=len(unused_sizes),
        removed=remove,
        kept=[_described(corpus, reasons_to_keep[digest]) for digest, corpus in spared.items()],
    )


def _unneeded_files(cache: Cache, kept: Collection[Corpus]) -> tuple[list[str], dict[str, int]]:
    """Find what the kept corpora can do without: the paths of stale records, and the size of each unused bulk file.

    A record is stale if it points to any unused bulk file.
    """
    sizes = {path: size for path, size in cache.sizes().items() if "/" in path}  # The others are the lease's.
    records = [path for path in sizes if path.startswith(f"{RECORDS}/")]
    bulk_by_record = _read_bulk_paths(cache, records)
    needed = _needed_bulk_paths(kept, bulk_by_record)

    stale_records = [record for record, bulk in bulk_by_record.items() if not bulk <= needed]
    bulk_files = [path for path in sizes if path not in bulk_by_record]
    unused_sizes = {path: sizes[path] for path in bulk_files if _bulk_path_of(path) not in needed}
    return stale_records, unused_sizes


def _read_bulk_paths(cache: Cache, records: list[str]) -> dict[str, set[str]]:
    """Return the bulk paths that each record points to. It is read as text, so it may be of any kind, or damaged."""

    def read(record: str) -> set[str]:
        return bulk_paths(cache.read(record).decode(errors="replace"))

    return dict(zip(records, cache.at_once(read, records), strict=True))


def _needed_bulk_paths(kept: Collection[Corpus], bulk_by_record: Mapping[str, set[str]]) -> set[str]:
    """Return what the kept corpora point to, and what a stage stored along with it, such as a token shard's counts."""
    in_kept_corpora: set[str] = set()
    for corpus in kept:
        in_kept_corpora |= bulk_paths(corpus)

    needed = set(in_kept_corpora)
    for record, bulk in bulk_by_record.items():
        # A dropped corpus may share files with a kept one, which is no reason to keep the rest of it.
        is_corpus = record.startswith(f"{record_folder(Corpus)}/")
        if not is_corpus and bulk & in_kept_corpora:
            needed |= bulk
    return needed


def _bulk_path_of(file: str) -> str:
    """Return the path by which records name a file. For a vocabulary's files, that is their folder."""
    return "/".join(file.split("/")[:2])


def _remove_files(cache: Cache, paths: list[str]) -> None:
    cache.at_once(lambda path: (cache.root / path).remove(), paths)


def _only_copies(cache: Cache, corpora: dict[str, Corpus]) -> dict[str, str]:
    """Find the corpora whose raw text is not all there. Return the reason for each, by its digest."""
    reasons = {
        corpus.digest: "an earlier release prepared it, and did not note from what" for corpus in corpora.values()
    }
    can_be_made_again = set()
    for shortcut in cache.all(CorpusShortcut).values():
        if shortcut.corpus not in corpora or not shortcut.sources:
            continue
        digest = corpora[shortcut.corpus].digest
        gone = next((source for source in shortcut.sources if not source.is_there()), None)
        if gone:
            reasons[digest] = f"{gone.name} is gone, or has shrunk"
        else:
            can_be_made_again.add(digest)
    return {digest: reason for digest, reason in reasons.items() if digest not in can_be_made_again}


def _pinned_corpora(storage: Location) -> Iterator[Corpus]:
    """Yield the corpora that runs and searches have recorded in their own folders."""
    for folder in _folders(storage):
        for file in [folder / CORPUS, *(folder / CORPORA).children()]:
            if not file.base_name.endswith(".json"):
                continue
            if pinned := file.read_record(SourcedCorpus):
                yield pinned.corpus


def _digests_in_records(storage: Location) -> set[str]:
    """Return the digests of the corpora that the records of runs and searches name."""
    digests = set()
    for folder in _folders(storage):
        if run := (folder / PRETRAINING).read_record(RunRecord):
            digests.add(run.corpus_digest)
        if search := (folder / SEARCH).read_record(SearchRecord):
            digests.update(search.digests.values())
    return digests


def _refuse_while_preparing(storage: Location) -> None:
    """Raise UserError if a command is at work that may be about to use some data.

    A run that has a checkpoint has named its data for good, so it is no obstacle.
    """
    for folder in [*_folders(storage), *_folders(storage / LOGS)]:
        if not Checkpoints.of(folder).any() and is_held(folder):
            raise UserError(f"A command is at work in {folder}, and may need this data. Clean up when it has ended.")


def _folders(parent: Location) -> Iterable[Location]:
    """List the folders in which a command may work."""
    return (child for child in parent.children() if child.base_name != PREPARED and child.is_folder())


def _described(corpus: Corpus, kept_because: str | None = None) -> UnusedCorpus:
    tokens = sum(language.train_tokens for language in corpus.languages.values())
    return UnusedCorpus(corpus.codes, corpus.vocabulary.size, tokens, kept_because)


def _bytes_by_folder(sizes: dict[str, int]) -> dict[str, int]:
    totals = Counter[str]()
    for path, size in sizes.items():
        totals[path.partition("/")[0]] += size
    return dict(totals)
