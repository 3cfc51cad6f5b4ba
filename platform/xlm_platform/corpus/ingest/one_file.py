"""Stream a raw file into text shards. An interrupted reading goes on after the last shard that it finished."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xlm_models.errors import UserError
from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.corpus.ingest.bundles import Bundle, read_blocks_of
from xlm_platform.corpus.ingest.fingerprint import Fingerprint
from xlm_platform.corpus.normalise import clean, cut
from xlm_platform.corpus.text_shards import (
    CONTINUES_LINE,
    PIECE_BYTES,
    SIDES,
    STARTS_DOCUMENT,
    STARTS_LINE,
    Text,
    line_sizes,
    write_shard,
)
from xlm_platform.storage.cache import Cache, key_of
from xlm_platform.storage.lines import TextBlock

SHARD_BYTES = 1 << 24
LONG_LINE_BYTES = 1 << 14  # A longer line is stored in parts, so that it can be shuffled and held out like others.
_LINE_COST = 16  # Short lines take memory too.
_SHARDS_A_ROUND = 4  # For a table of many languages, which would otherwise get tiny shards.


@dataclass(frozen=True)
class Ingested:
    """A whole file, by the language that its records name, or "" if they name none."""

    RECORD_FOLDER: ClassVar[str] = "Ingested"
    texts: dict[str, Text]
    empty: dict[str, int]  # Records with no text, and pairs with a blank side.
    fingerprint: str = ""
    remarks: dict[str, int] = field(default_factory=dict)  # How many rows were skipped or joined, and why.


@dataclass(frozen=True)
class Round:
    """The shards that were written together, and where in the file they end."""

    RECORD_FOLDER: ClassVar[str] = "Round"
    texts: dict[str, Text]
    lines: int
    offset: int


def already_ingested(cache: Cache, file: RawFile | Bundle) -> Ingested | None:
    return cache.get(Ingested, key_of(file.stamp))


def finished_rounds(cache: Cache, file: RawFile | Bundle, first: int = 0) -> Iterator[Round]:
    for number in itertools.count(first):
        if not (found := cache.get(Round, key_of(file.stamp, number))):
            return
        yield found


def ingest(cache: Cache, file: RawFile | Bundle) -> Ingested:
    """Read, clean and store a file's text."""
    writer = _RoundWriter(cache, file)
    fingerprint = Fingerprint()
    offered = Counter[str]()  # Documents, by language.
    remarks = Counter[str]()
    lines_seen = 0
    after_blank = not writer.lines_done
    for block in fingerprint.passing(read_blocks_of(file)):
        remarks.update(block.remarks)
        if not block.lines:
            continue
        offered[block.language] += len(block.lengths or ())
        first = lines_seen
        lines_seen += len(block.lines)
        if lines_seen > writer.lines_done:
            table, after_blank = rows_of(block, first, after_blank)
            writer.add(block, table)
    parts = writer.finish()
    texts = {code: Text.joined([part[code] for part in parts if code in part]) for code in offered}
    empty = {code: max(0, offered[code] - text.documents) for code, text in texts.items()}
    return cache.put(key_of(file.stamp), Ingested(texts, empty, fingerprint.digest, dict(remarks)))


class _RoundWriter:
    """Collects cleaned lines, and writes a round of shards whenever there are enough.

    A round ends where the cleaned text says, so that the shards do not depend on how the file was saved.
    """

    def __init__(self, cache: Cache, file: RawFile | Bundle) -> None:
        self._cache = cache
        self._file = file
        self._state_before = _state(file)
        self._rounds = list(finished_rounds(cache, file))
        self._waiting: list[tuple[str, pa.Table]] = []
        self._waiting_bytes = 0

    @property
    def lines_done(self) -> int:
        return self._rounds[-1].lines if self._rounds else 0

    def add(self, block: TextBlock, table: pa.Table) -> None:
        """Take a block's cleaned lines, but for those that an earlier reading has stored."""
        table = table.slice(np.searchsorted(table["line"].to_numpy(), self.lines_done))
        limit = SHARD_BYTES * (_SHARDS_A_ROUND if block.language else 1)
        while len(table) and (sizes := self._waiting_bytes + _costs(table).cumsum())[-1] >= limit:
            lines = table["line"].to_numpy()
            lines_done = int(lines[np.searchsorted(sizes, limit)]) + 1
            end = np.searchsorted(lines, lines_done)
            self._waiting.append((block.language, table.slice(0, end)))
            finished = Round(self._write_waiting(), lines_done, block.offset)
            self._rounds.append(self._cache.put(key_of(self._file.stamp, len(self._rounds)), finished))
            table = table.slice(end)
        self._waiting.append((block.language, table))
        self._waiting_bytes += int(_costs(table).sum())

    def finish(self) -> list[dict[str, Text]]:
        """Write what is left, and return the text of every round by language."""
        return [*(finished.texts for finished in self._rounds), self._write_waiting()]

    def _write_waiting(self) -> dict[str, Text]:
        texts = _write(self._cache, self._waiting)
        _check_unchanged(self._file, self._state_before)
        self._waiting = []
        self._waiting_bytes = 0
        return texts


def rows_of(block: TextBlock, first: int = 0, after_blank: bool = True) -> tuple[pa.Table, bool]:
    """Clean a block. Return its lines that are not blank, numbered from `first`, and whether the last one was blank."""
    text, hashes = clean(block.lines)
    blank = pc.binary_length(text).to_numpy() == 0
    sides = {}
    if block.translations is not None:
        other, other_hashes = clean(block.translations)
        blank |= pc.binary_length(other).to_numpy() == 0
        sides = dict(zip(SIDES, (hashes, other_hashes), strict=True))
        text = pc.binary_join_element_wise(text, other, "\t")
        hashes = hashes * np.uint64(3) + other_hashes
    if block.lengths is None:
        documents = blank.cumsum() + after_blank
    else:
        documents = np.repeat(np.arange(1, len(block.lengths) + 1), block.lengths)
    table = pa.table({"text": text, "hash": hashes, **sides, "line": np.arange(len(text)) + first}).filter(~blank)
    starts = np.where(np.diff(documents[~blank], prepend=0), STARTS_DOCUMENT, STARTS_LINE).astype(np.uint8)
    table = table.append_column("start", pa.array(starts))
    ends_blank = bool(blank[-1]) if len(blank) else after_blank
    return (table if sides else _with_long_lines_cut(table)), ends_blank


def _with_long_lines_cut(table: pa.Table) -> pa.Table:
    tables = []
    taken = 0
    for index in np.flatnonzero(line_sizes(table) > LONG_LINE_BYTES).tolist():
        line = table["text"][index].as_buffer().to_pybytes()
        text, hashes = clean(list(cut(line, PIECE_BYTES)))
        starts = np.full(len(text), CONTINUES_LINE, np.uint8)
        starts[0] = table["start"][index].as_py()
        numbers = np.full(len(text), table["line"][index].as_py())
        tables.append(table.slice(taken, index - taken))
        tables.append(pa.table([text, hashes, numbers, starts], table.column_names))
        taken = index + 1
    return pa.concat_tables([*tables, table.slice(taken)])


def _costs(table: pa.Table) -> np.ndarray:
    return line_sizes(table) + _LINE_COST


def _write(cache: Cache, waiting: list[tuple[str, pa.Table]]) -> dict[str, Text]:
    by_language = defaultdict(list)
    for language, table in waiting:
        by_language[language].append(table)
    texts = {}
    for language, tables in by_language.items():
        table = pa.concat_tables(tables).drop_columns("line")
        costs = _costs(table)
        _, firsts, counts = np.unique((costs.cumsum() - costs) // SHARD_BYTES, return_index=True, return_counts=True)
        texts[language] = Text.joined(
            [write_shard(cache, table.slice(*part)) for part in zip(firsts, counts, strict=True)]
        )
    return texts


def _state(file: RawFile | Bundle) -> list[tuple[int, int]]:
    infos = [listed.location.info() for listed in file.files]
    return [(info.size, info.mtime_ns) for info in infos]


def _check_unchanged(file: RawFile | Bundle, before: list[tuple[int, int]]) -> None:
    if _state(file) != before or [size for size, _ in before] != [listed.size for listed in file.files]:
        raise UserError(f"{file.location} changed while it was read. Run the command again once it is complete.")
