"""Which files a corpus was made from, and whether they still hold that text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.files.find import Found
from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.corpus.ingest.bundles import fingerprint_files
from xlm_platform.corpus.ingest.many_files import ingest_all
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.runtime.parallel_map import ParallelMap
from xlm_platform.settings.data import Data
from xlm_platform.storage.cache import Cache, key_of
from xlm_platform.storage.location import Location

_QUICK_TO_READ_BYTES = 1 << 26


@dataclass(frozen=True)
class SourceFile:
    """A raw file that a corpus was made from."""

    name: str
    size: int
    stamp: str  # While this stays, the file need not be read again.
    content: str  # A hash of its text, of its language, and of whether it is for training, validation or TLM.

    def is_there(self) -> bool:
        """Tell whether the file exists, and has not shrunk."""
        with suppress(UserError, OSError):
            info = Location.of(self.name).info()
            return info.is_file and info.size >= self.size
        return False


@dataclass(frozen=True)
class SourcedCorpus:
    """A corpus with the files that it was made from.

    A run stores this in its own folder, and then needs neither the raw text nor the cache's records.
    """

    corpus: Corpus
    sources: list[SourceFile]  # Format 1 did not record them.


class TextChanged(UserError):
    """A file does not hold the text that a corpus was made from. The message names it."""


def source_file(role: str, file: RawFile, fingerprint: str) -> SourceFile:
    content = key_of(role, sorted(file.languages), fingerprint)
    return SourceFile(file.location.name, file.size, _stamp(role, file), content)


def compare_text(
    stored: SourcedCorpus, found: Found, data: Data, cache: Cache, parallel_map: ParallelMap
) -> list[SourceFile]:
    """Raise TextChanged unless the files that are found are those of the corpus. Some may have been moved or deleted.

    Return the corpus's sources, with the names and stamps that they have now.
    """
    if not stored.sources:
        return list(_compare_with_text_shards(stored.corpus, found, data, cache, parallel_map))
    by_stamp = {source.stamp: source for source in stored.sources}
    present = []
    for role, files in found.by_role.items():
        touched = []
        for file in files:
            if untouched := by_stamp.get(_stamp(role, file)):
                present.append(untouched)
            else:
                touched.append(file)
        present += _compare_touched_files(stored.sources, role, touched, cache, parallel_map)
    return present + _deleted_sources(stored.sources, present)


def _compare_touched_files(
    stored: Sequence[SourceFile], role: str, files: Sequence[RawFile], cache: Cache, parallel_map: ParallelMap
) -> list[SourceFile]:
    """Read files whose stamps are not known, and raise TextChanged unless each holds the text of a stored source."""
    size_by_name = {source.name: source.size for source in stored}
    for file in files:
        has_another_size = size_by_name.get(file.location.name, file.size) != file.size
        if has_another_size and file.size > _QUICK_TO_READ_BYTES:  # It is not worth a long read to make sure.
            raise TextChanged(f"{file.location} has changed")

    stored_contents = {source.content for source in stored}
    fingerprints = fingerprint_files(files, cache, parallel_map)
    sources = []
    for file in files:
        source = source_file(role, file, fingerprints[file.location.name])
        if source.content not in stored_contents:
            difference = "has changed" if source.name in size_by_name else "is new"
            raise TextChanged(f"{file.location} {difference}")
        sources.append(source)
    return sources


def _deleted_sources(stored: Sequence[SourceFile], present: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the stored sources that were not found. Raise TextChanged if the job has left out one that exists."""
    present_contents = {source.content for source in present}
    absent = [source for source in stored if source.content not in present_contents]
    for source in absent:
        if source.is_there():
            raise TextChanged(f"{source.name} is no longer among the job's files")
    return absent


def _compare_with_text_shards(
    corpus: Corpus, found: Found, data: Data, cache: Cache, parallel_map: ParallelMap
) -> Iterator[SourceFile]:
    """Compare the files with a corpus of format 1, which did not record its sources.

    The same text is stored once. So if a file is unchanged, ingesting it gives shards that the corpus has.
    """
    if data.languages:
        dropped = set(corpus.codes) - set(data.languages)
        if dropped:
            raise TextChanged(f"data.languages no longer has {min(dropped)}")
    chosen = corpus.codes if data.max_languages else data.languages  # With neither setting, all are chosen.
    known_paths = set(corpus.text_paths)
    for role, files in found.by_role.items():
        for file, (_, ingested) in zip(files, ingest_all(files, cache, parallel_map), strict=True):
            for named_code, text in ingested.texts.items():
                is_chosen = not chosen or _languages_of(file, named_code, data) <= set(chosen)
                if is_chosen and not known_paths.issuperset(shard.path for shard in text.shards):
                    raise TextChanged(f"{file.location} is new or has changed")
            yield source_file(role, file, ingested.fingerprint)


def _languages_of(file: RawFile, named_code: str, data: Data) -> set[str | None]:
    """Return the languages of those records of a file that name `named_code`, which is empty if they name none."""
    if file.languages:
        return set(file.languages)
    return {data.alias(named_code) if named_code else file.guess}


def _stamp(role: str, file: RawFile) -> str:
    return key_of(role, file.languages, file.source_stamp)
