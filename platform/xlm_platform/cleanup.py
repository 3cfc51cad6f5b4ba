"""Prepared data that no run or search uses: finding it, and removing it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.corpus.prepare import Unchanged
from xlm_platform.corpus.provenance import SourcedCorpus
from xlm_platform.models.checkpoint import Checkpoints
from xlm_platform.models.run_record import RunRecord
from xlm_platform.search.records import SearchRecord
from xlm_platform.storage.cache import RECORDS, Cache, bulk_paths
from xlm_platform.storage.layout import CORPORA, CORPUS, LOGS, PREPARED, PRETRAINING, SEARCH
from xlm_platform.storage.lease import exclusively, is_held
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
    """With `force`, data whose raw text is gone counts as unused too."""
    cache = Cache.under(storage)
    if not cache.root.is_folder():
        raise UserError(f"{storage} holds no prepared data. Give the job file or its storage folder.")
    with exclusively(cache.root) if remove else nullcontext():  # No command begins to use the data meanwhile.
        if remove:
            _refuse_while_preparing(storage)
        corpora = cache.all(Corpus)
        pinned = list(_pinned_corpora(storage))
        digests_in_use = _digests_in_use(storage) | {corpus.digest for corpus in pinned}
        idle = {key: corpus for key, corpus in corpora.items() if corpus.digest not in digests_in_use}
        only_copies = {} if force else _only_copies(cache, idle)
        dropped = {corpus.digest: corpus for corpus in idle.values() if corpus.digest not in only_copies}
        kept = [*pinned, *(corpus for corpus in corpora.values() if corpus.digest not in dropped)]
        sizes = _sweep(cache, kept, remove)
    spared = {corpus.digest: corpus for corpus in idle.values() if corpus.digest in only_copies}
    return Unused(
        corpora=[_described(corpus) for corpus in dropped.values()],
        bytes=_bytes_by_folder(sizes),
        files=len(sizes),
        removed=remove,
        kept=[_described(corpus, only_copies[digest]) for digest, corpus in spared.items()],
    )


def _sweep(cache: Cache, kept: Collection[Corpus], remove: bool) -> dict[str, int]:
    """Return the size of each bulk file that none of the kept corpora needs, and remove those files if asked to."""
    sizes = {path: size for path, size in cache.sizes().items() if "/" in path}  # The others are the lease's.
    records = [path for path in sizes if path.startswith(f"{RECORDS}/")]
    bulk_of_record = dict(
        zip(
            records,
            cache.at_once(lambda path: bulk_paths(cache.read(path).decode(errors="replace")), records),
            strict=True,
        )
    )

    needed = set().union(*map(bulk_paths, kept))
    stage_records = (bulk for path, bulk in bulk_of_record.items() if f"/{Corpus.__name__}/" not in path)
    needed = needed.union(*(bulk for bulk in stage_records if bulk & needed))  # Such as a token shard's own counts.

    stale_records = [path for path, bulk in bulk_of_record.items() if bulk - needed]
    unused = [path for path in sizes if path not in bulk_of_record and _bulk_path_of(path) not in needed]
    if remove:
        for paths in (stale_records, unused):  # Records first, so that none ever points at nothing.
            cache.at_once(lambda path: (cache.root / path).remove(), paths)
    return {path: sizes[path] for path in unused}


def _bulk_path_of(file: str) -> str:
    """A record names a vocabulary by its folder."""
    return "/".join(file.split("/")[:2])


def _only_copies(cache: Cache, corpora: dict[str, Corpus]) -> dict[str, str]:
    """Find the corpora whose raw text is not all there. Return the reason for each, by its digest."""
    reasons = {
        corpus.digest: "an earlier release prepared it, and did not note from what" for corpus in corpora.values()
    }
    can_be_made_again = set()
    for made in cache.all(Unchanged).values():
        if made.corpus in corpora and made.sources:
            digest = corpora[made.corpus].digest
            if gone := next((source for source in made.sources if not source.is_there()), None):
                reasons[digest] = f"{gone.name} is gone, or has shrunk"
            else:
                can_be_made_again.add(digest)
    return {digest: reason for digest, reason in reasons.items() if digest not in can_be_made_again}


def _pinned_corpora(storage: Location) -> Iterator[Corpus]:
    for folder in _folders(storage):
        for pin in [folder / CORPUS, *(folder / CORPORA).children()]:
            if pin.base_name.endswith(".json") and (pinned := pin.read_record(SourcedCorpus)):
                yield pinned.corpus


def _digests_in_use(storage: Location) -> set[str]:
    digests = set()
    for folder in _folders(storage):
        if trained := (folder / PRETRAINING).read_record(RunRecord):
            digests.add(trained.corpus_digest)
        if searched := (folder / SEARCH).read_record(SearchRecord):
            digests |= set(searched.digests.values())
    return digests


def _refuse_while_preparing(storage: Location) -> None:
    """A run that has a checkpoint has named its data for good. Any other command may be about to use some."""
    for folder in [*_folders(storage), *_folders(storage / LOGS)]:
        if not Checkpoints.of(folder).any() and is_held(folder):
            raise UserError(f"A command is at work in {folder}, and may need this data. Clean up when it has ended.")


def _folders(parent: Location) -> Iterable[Location]:
    return (child for child in parent.children() if child.base_name != PREPARED and child.is_folder())


def _described(corpus: Corpus, kept_because: str | None = None) -> UnusedCorpus:
    tokens = sum(language.train_tokens for language in corpus.languages.values())
    return UnusedCorpus(corpus.codes, corpus.vocabulary.size, tokens, kept_because)


def _bytes_by_folder(sizes: dict[str, int]) -> dict[str, int]:
    totals = Counter[str]()
    for path, size in sizes.items():
        totals[path.partition("/")[0]] += size
    return dict(totals)
