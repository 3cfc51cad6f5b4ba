"""The readers of bitext."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from xlm_models.errors import UserError
from xlm_platform.corpus.files.pair_columns import open_bitext, score_column
from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.corpus.read.records import encoded
from xlm_platform.output.quoting import quoted
from xlm_platform.storage.lines import BLOCK_BYTES, TextBlock, numbered_lines
from xlm_platform.tables.table import Table, value_of

_PAIR_COST = 64  # Short pairs take memory too.

Pair = tuple[bytes, bytes, int]  # The two sides, and how far the reading has come.


def read_opus(file: RawFile) -> Iterator[TextBlock]:
    """Read two files whose lines correspond."""
    return _pair_blocks(file, _aligned_lines(file))


def read_pair_table(file: RawFile) -> Iterator[TextBlock]:
    """Read a table with a column for each language, without the rows that score below the file's threshold."""
    if not file.columns:  # It has no rows.
        return
    table = open_bitext(file.location, file.languages, file.columns)
    scores = None if file.min_score is None else score_column(open_bitext(file.location, file.languages, file.columns))
    remarks = Counter[str]()

    def pairs() -> Iterator[Pair]:
        wanted = {*file.columns, *(column.partition(".")[0] for column in file.columns), scores or ""}
        for number, record, offset in table.rows(wanted):
            if scores and _score(table, number, record.get(scores)) < (file.min_score or 0.0):
                remarks["pairs below min_score, dropped"] += 1
                continue
            first, second = (_side(table, number, value_of(record, column), column) for column in file.columns)
            yield first, second, offset

    yield from _pair_blocks(file, pairs())
    if all_remarks := remarks + table.remarks:
        yield TextBlock([], file.size, lengths=[], translations=[], remarks=all_remarks)


def _score(table: Table, number: int, value: object) -> float:
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        raise UserError(f"{table.place(number)} has the score {quoted(value)}, which is no number.") from None


def _side(table: Table, number: int, text: object, column: str) -> bytes:
    if not isinstance(text, str | None):
        raise UserError(f"{table.place(number)} has no text under {quoted(column)}.")
    return encoded(text or "", table, number).replace(b"\n", b" ")


def _aligned_lines(file: RawFile) -> Iterator[Pair]:
    counts = [0, 0]
    for lines in itertools.zip_longest(*(numbered_lines(side.location) for side in file.files)):
        if None not in lines:
            (number, first, offset), (_, second, _) = lines
            counts = [number, number]
            yield first, second, offset
            continue
        longer = 1 if lines[0] is None else 0
        number, extra, _ = lines[longer]
        if extra.strip():  # Blank lines at the end of one file do no harm.
            counts[longer] = number
    if counts[0] != counts[1]:
        one, other = (f"{side.location} has {count:,} lines" for side, count in zip(file.files, counts, strict=True))
        raise UserError(
            f"{one} and {other}, so they are not aligned. Line N of one must translate line N of the other."
        )


def _pair_blocks(file: RawFile, pairs: Iterable[Pair]) -> Iterator[TextBlock]:
    """Put the side whose code sorts first in front, so that corpora of either direction add up."""
    for batch in _batches(pairs):
        first, second, offsets = map(list, zip(*batch, strict=True))
        if file.languages[0] > file.languages[1]:
            first, second = second, first
        yield TextBlock(first, offsets[-1], lengths=[1] * len(first), translations=second)


def _batches(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """Group the pairs that have any text, a few megabytes at a time."""
    batch = []
    size = 0
    for first, second, offset in pairs:
        if first.strip() or second.strip():
            batch.append((first, second, offset))
            size += len(first) + len(second) + _PAIR_COST
            if size >= BLOCK_BYTES:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch
