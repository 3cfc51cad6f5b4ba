"""Which files a corpus was made from, and whether they still hold that text."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.files.find import Found
from xlm_platform.corpus.files.sources import RawFile
from xlm_platform.corpus.ingest.bundles import fingerprint_files
from xlm_platform.corpus.ingest.many_files import ingest_all
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.runtime.parallel_map import Map
from xlm_platform.settings.data import Data
from xlm_platform.storage.cache import Cache, key_of
from xlm_platform.storage.location import Location

_QUICK_TO_READ_BYTES = 1 << 26


@dataclass(frozen=True)
class SourceFile:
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
    """A run stores this in its own folder, and then needs neither the raw text nor the cache's records."""

    corpus: Corpus
    sources: list[SourceFile]  # Format 1 did not record them.


class OtherText(UserError):
    """A file does not hold the text that a corpus was made from. The message names it."""


def source_file(role: str, file: RawFile, fingerprint: str) -> SourceFile:
    content = key_of(role, sorted(file.languages), fingerprint)
    return SourceFile(file.location.name, file.size, _stamp(role, file), content)


def compare_text(stored: SourcedCorpus, found: Found, data: Data, cache: Cache, run: Map) -> list[SourceFile]:
    """Raise OtherText unless the files that are found are those of the corpus. Some may have been moved or deleted.

    Return the corpus's sources, with the names and stamps that they have now.
    """
    if not stored.sources:
        return list(_compare_with_text_shards(stored.corpus, found, data, cache, run))
    by_stamp = {source.stamp: source for source in stored.sources}
    by_name = {source.name: source for source in stored.sources}
    contents = {source.content for source in stored.sources}
    present = []
    for role, files in found.by_role.items():
        present += [by_stamp[_stamp(role, file)] for file in files if _stamp(role, file) in by_stamp]
        touched = [file for file in files if _stamp(role, file) not in by_stamp]
        for file in touched:
            before = by_name.get(file.location.name)
            if before and before.size != file.size > _QUICK_TO_READ_BYTES:
                raise OtherText(f"{file.location} has changed")
        fingerprints = fingerprint_files(touched, cache, run)
        for file in touched:
            present.append(source_file(role, file, fingerprints[file.location.name]))
            if present[-1].content not in contents:
                raise OtherText(f"{file.location} {'has changed' if file.location.name in by_name else 'is new'}")

    present_contents = {source.content for source in present}
    absent = [source for source in stored.sources if source.content not in present_contents]
    for source in absent:
        if source.is_there():
            raise OtherText(f"{source.name} is no longer among the job's files")
    return present + absent


def _compare_with_text_shards(corpus: Corpus, found: Found, data: Data, cache: Cache, run: Map) -> Iterator[SourceFile]:
    """For a corpus of format 1. The same text is stored once, so its files are ingested into its own shards."""
    if data.languages and (dropped := set(corpus.codes) - set(data.languages)):
        raise OtherText(f"data.languages no longer has {min(dropped)}")
    known = set(corpus.text_paths)
    for role, files in found.by_role.items():
        for file, (_, ingested) in zip(files, ingest_all(files, cache, run), strict=True):
            for code, text in ingested.texts.items():
                codes = set(file.languages or [data.alias(code) if code else file.guess])
                chosen = corpus.codes if data.max_languages else data.languages or codes
                if codes <= set(chosen) and any(shard.path not in known for shard in text.shards):
                    raise OtherText(f"{file.location} is new or has changed")
            yield source_file(role, file, ingested.fingerprint)


def _stamp(role: str, file: RawFile) -> str:
    return key_of(role, file.languages, file.stamp)
