"""Text shards: cleaned lines with their hashes, in Arrow files of about SHARD_BYTES.

A piece is what gets held out: a document, or a run of about PIECE_BYTES of a longer one. A pair is stored as one line,
with a tab between its sides.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from pyarrow import ipc

from xlm_platform.storage.cache import Cache, damaged_among, key_of

PIECE_BYTES = 1 << 11
SKETCH_SIZE = 256
SIDES = ("first_side", "second_side")  # The columns with the hashes of a pair's sides.

# How a stored line relates to the one before it.
CONTINUES_LINE, STARTS_LINE, STARTS_DOCUMENT = range(3)


@dataclass(frozen=True)
class TextShard:
    path: str
    digest: str
    lines: int  # As stored: each part of a long line counts.
    source_lines: int
    size: int
    lowest: dict[str, int]  # The lowest value in each column that can order the holding out.


@dataclass(frozen=True)
class Text:
    """One language's or pair's share of a file."""

    documents: int
    shards: list[TextShard]
    sketch: list[int]  # The lowest line hashes, from which the number of distinct lines is estimated.

    @classmethod
    def joined(cls, texts: Sequence["Text"]) -> "Text":
        sketch = sorted({value for text in texts for value in text.sketch})[:SKETCH_SIZE]
        return cls(sum(text.documents for text in texts), [shard for text in texts for shard in text.shards], sketch)

    @property
    def digest(self) -> str:
        """It ignores the file's name, format, compression, line endings, spacing and Unicode composition."""
        return key_of([shard.digest for shard in self.shards])

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def lines(self) -> int:
        return sum(shard.lines for shard in self.shards)

    @property
    def distinct_lines(self) -> float:
        """Exact when there are few. Otherwise, k evenly spread hashes below x mean about k / x of them in all."""
        if len(self.sketch) < SKETCH_SIZE:
            return len(self.sketch)
        return min(self.lines, (SKETCH_SIZE - 1) * 2**64 / self.sketch[-1])


def line_sizes(table: pa.Table) -> np.ndarray:
    return pc.binary_length(table["text"]).to_numpy().astype(np.int64)


def write_shard(cache: Cache, table: pa.Table) -> Text:
    """From the columns `text`, `start`, `hash` and, of pairs, SIDES. The same content is stored once."""
    table = table.combine_chunks()
    starts, hashes, sizes = table["start"].to_numpy(), table["hash"].to_numpy(), line_sizes(table)
    text = table["text"].chunk(0)
    first = np.frombuffer(text.buffers()[1], np.int32)[text.offset]
    digest = key_of(
        [
            xxhash.xxh3_128_hexdigest(part)
            for part in (text.buffers()[2][first : first + sizes.sum()], sizes.data, starts.data)
        ]
    )
    shard = cache.get(TextShard, digest)
    if not shard or damaged_among([shard.path], partial(read_shard, cache)):
        # A line ends its piece with a chance in proportion to its length, decided by its own hash.
        opens_piece = (starts == STARTS_DOCUMENT) | np.r_[True, (hashes % PIECE_BYTES < sizes)[:-1]]
        pieces = np.add.reduceat(hashes, np.flatnonzero(opens_piece))[opens_piece.cumsum() - 1]
        table = table.append_column("piece", pa.array(pieces))
        sink, options = pa.BufferOutputStream(), ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with ipc.new_file(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        lowest = {name: pc.min(table[name]).as_py() for name in ("piece", *SIDES) if name in table.column_names}
        path = cache.write("text", ".arrow", sink.getvalue())
        shard = cache.put(
            digest, TextShard(path, digest, len(table), int((starts != CONTINUES_LINE).sum()), int(sizes.sum()), lowest)
        )
    ordered = np.sort(hashes)
    sketch = ordered[np.r_[True, ordered[1:] != ordered[:-1]]][:SKETCH_SIZE]
    return Text(int((starts == STARTS_DOCUMENT).sum()), [shard], sketch.tolist())


def read_shard(cache: Cache, path: str) -> pa.Table:
    """Read the columns that were written, and `piece`, the hash of each line's piece."""
    content = cache.read(path)
    try:
        return ipc.open_file(content, options=ipc.IpcReadOptions(use_threads=False)).read_all()
    except (pa.ArrowException, OSError):  # Format 1 has no checksum that would have shown it.
        raise cache.damage(path) from None
