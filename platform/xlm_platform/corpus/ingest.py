"""Stream a raw file into text shards, hashing its lines and pieces on the way.

A piece is what gets held out: a document, or a run of about PIECE_BYTES of a longer one.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import ipc

from xlm_models.errors import UserError
from xlm_platform.corpus.cache import Cache, key_of
from xlm_platform.corpus.formats import cut, read_lines
from xlm_platform.corpus.sources import RawFile, empty_file

SHARD_BYTES = 1 << 24
PIECE_BYTES = 1 << 11
LONG_LINE_BYTES = 1 << 14  # A longer line is stored in parts, so that it can be shuffled and held out like others.
SKETCH_SIZE = 256

# How a stored line relates to the one before it.
CONTINUES_LINE, STARTS_LINE, STARTS_DOCUMENT = range(3)


@dataclass(frozen=True)
class TextShard:
    path: str
    digest: str
    lines: int  # As stored: each part of a long line counts.
    size: int
    lowest_piece: int


@dataclass(frozen=True)
class Text:
    """A file's content. The digest ignores its name, compression, line endings, spacing and Unicode composition."""

    digest: str
    documents: int
    shards: list[TextShard]
    sketch: list[int]  # The lowest line hashes, from which the number of distinct lines is estimated.


@dataclass(frozen=True)
class SeenFile:
    digest: str


def hash_lines(lines: Iterable[bytes]) -> np.ndarray:
    """Lines that NFKC makes equal get the same tokens, so they hash alike and are held out together."""
    folded = (line if line.isascii() else unicodedata.normalize("NFKC", line.decode()).encode() for line in lines)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, folded), np.uint64)


def already_ingested(cache: Cache, file: RawFile) -> Text | None:
    seen = cache.get(SeenFile, key_of(file.stamp()))
    return cache.get(Text, seen.digest) if seen else None


def ingest(cache: Cache, file: RawFile) -> Text:
    stamp, shards, documents, sketch = file.stamp(), [], 0, np.empty(0, np.uint64)
    try:
        for lines, starts in _batches(read_lines(file.location)):
            hashes = hash_lines(lines)
            shards.append(_write_shard(cache, lines, np.array(starts, np.uint8), hashes))
            documents += starts.count(STARTS_DOCUMENT)
            sketch = np.union1d(sketch, hashes)[:SKETCH_SIZE]
        if not shards:
            raise empty_file(file)
        if file.stamp() != stamp:
            raise UserError(f"{file.location} changed while it was read. Run the command again once it is complete.")
    except UserError:
        _discard(cache, shards)
        raise
    digest = key_of([shard.digest for shard in shards])
    if text := cache.get(Text, digest):  # The same content under another name or date.
        _discard(cache, shards)
    else:
        text = cache.put(digest, Text(digest, documents, shards, sketch.tolist()))
    cache.put(key_of(stamp), SeenFile(digest))
    return text


def read_shard(cache: Cache, shard: TextShard) -> pa.Table:
    """Columns: `text`, `start`, the line's `hash`, and its `piece`'s hash."""
    return ipc.open_file(cache.read(shard.path)).read_all()


def _batches(source: Iterable[str]) -> Iterator[tuple[list[bytes], list[int]]]:
    lines: list[bytes] = []
    starts: list[int] = []
    size, start = 0, STARTS_DOCUMENT
    for text in source:
        if not text:
            start = STARTS_DOCUMENT
            continue
        # Composition and spacing depend on what saved the file, and must not change the result.
        line = " ".join(unicodedata.normalize("NFC", text).split()).encode()
        for part in (line,) if len(line) <= LONG_LINE_BYTES else cut(line, PIECE_BYTES):
            lines.append(part)
            starts.append(start)
            size, start = size + len(part) + 16, CONTINUES_LINE  # Short lines cost memory too.
            if size >= SHARD_BYTES:
                yield lines, starts
                lines, starts, size = [], [], 0
        start = STARTS_LINE
    if lines:
        yield lines, starts


def _write_shard(cache: Cache, lines: list[bytes], starts: np.ndarray, hashes: np.ndarray) -> TextShard:
    sizes = np.fromiter(map(len, lines), np.uint64)
    # A line ends its piece with a chance in proportion to its length, decided by its own hash.
    opens_piece = (starts == STARTS_DOCUMENT) | np.r_[True, (hashes % PIECE_BYTES < sizes)[:-1]]
    pieces = np.add.reduceat(hashes, np.flatnonzero(opens_piece))[opens_piece.cumsum() - 1]
    table = pa.table({"text": pa.array(lines, pa.string()), "start": starts, "hash": hashes, "piece": pieces})
    sink = pa.BufferOutputStream()
    with ipc.new_file(sink, table.schema, options=ipc.IpcWriteOptions(compression="lz4", use_threads=False)) as writer:
        writer.write_table(table)
    digest = xxhash.xxh3_128_hexdigest(b"\n".join([*lines, starts.tobytes()]))
    return TextShard(
        cache.write("text", ".arrow", sink.getvalue()), digest, len(lines), int(sizes.sum()), int(pieces.min())
    )


def _discard(cache: Cache, shards: list[TextShard]) -> None:
    for shard in shards:
        (cache.root / shard.path).remove()
