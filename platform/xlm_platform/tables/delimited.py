"""Tables as text with separators: which separator a file has, where its header is, and what its quotes mean.

With commas, semicolons or bars, quotes are CSV's. Files with tabs are published both with and without quoting, and
in the second kind a quote is just text. So there a line that has the table's width is one row, whatever it holds.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from xlm_models.errors import UserError
from xlm_platform.storage.lines import MAX_LINE_BYTES, read_blocks, suffix_of
from xlm_platform.storage.location import Location
from xlm_platform.tables.table import Row, Table

TITLE_LINES = "lines above the header, skipped"
JOINED_ROWS = "rows whose quotes span several lines"
_SEPARATOR_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_SAMPLE_LINES = 200
_MOST_TITLE_LINES = 10
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_OPEN_QUOTE = re.compile(r'"[^"]*(?:""[^"]*)*')

Line = tuple[int, str, int]  # Its number, its text, and how far into the stored file the reading has come.

csv.field_size_limit(MAX_LINE_BYTES)


@dataclass(frozen=True)
class _Dialect:
    separator: str
    width: int
    quoted_columns: frozenset[int] = field(default_factory=frozenset)  # With tabs: those that are quoted throughout.


def open_delimited(location: Location, is_column_name: Callable[[str], bool]) -> Table:
    sample = list(itertools.islice((line for line in _lines(location) if line[1].strip()), _SAMPLE_LINES))
    if not sample:
        return Table(location, [], lambda _: iter(()), has_header=False)
    separator = _separator([text for _, text, _ in sample], suffix_of(location.base_name))
    sample = [line for line in sample if any(_cells_alone(line[1], separator))] or sample
    top = [_cells_alone(text, separator) for _, text, _ in sample[:_MOST_TITLE_LINES]]
    header_index = _header_index(top, is_column_name)
    remarks = Counter[str]()
    if header_index is None:
        body = sample
        header_line = 0
        columns = [str(number + 1) for number in range(_width([text for _, text, _ in body], separator))]
    else:
        body = sample[header_index + 1 :]
        header_line = sample[header_index][0]
        columns = _without_blank_end(top[header_index])
        remarks[TITLE_LINES] = header_index
    quoted = _quoted_columns([text for _, text, _ in body]) if separator == "\t" else frozenset()
    dialect = _Dialect(separator, len(columns), quoted)

    def rows(_: object) -> Iterator[Row]:
        lines = itertools.islice(_lines(location), header_line, None)
        for number, cells, offset in _rows(location, lines, dialect, remarks):
            yield number, dict(zip(columns, cells, strict=False)), offset

    return Table(location, columns, rows, has_header=header_index is not None, remarks=remarks)


def _lines(location: Location) -> Iterator[Line]:
    for block in read_blocks(location):
        texts = b"\n".join(block.lines).decode().replace("\r", " ").split("\n")
        yield from zip(itertools.count(block.first), texts, itertools.repeat(block.offset))


def _separator(sample: Sequence[str], suffix: str) -> str:
    """Choose the separator that cuts the most rows into one width. Tabs go first, since text seldom holds any."""
    usual = "," if suffix == "csv" else "\t"
    shares = {separator: _share_of_one_width(sample, separator) for separator in (usual, *_SEPARATOR_NAMES)}
    if shares["\t"] >= 0.5:
        return "\t"
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] >= 0.5 else usual


def _share_of_one_width(sample: Sequence[str], separator: str) -> float:
    """Return the share of the rows that have the commonest width above one."""
    readings = [_csv_rows(sample, separator)]
    if separator == "\t":
        readings.append([line.split("\t") for line in sample])
    shares = [0.0]
    for rows in readings:
        widths = Counter(len(row) for row in rows if len(row) > 1)
        shares += [count / len(rows) for count in widths.values()]
    return max(shares)


def _csv_rows(lines: Iterable[str], separator: str) -> list[list[str]]:
    """Parse a sample, and forgive its faults. They are named when the rows are read."""
    try:
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _cells_alone(line: str, separator: str) -> list[str]:
    """Return a line's cells without their quotes and spaces, as they would be in a header."""
    return [cell.strip() for row in _csv_rows([line], separator) for cell in row]


def _without_blank_end(cells: Sequence[str]) -> list[str]:
    last_filled = max((index for index, cell in enumerate(cells) if cell.strip()), default=-1)
    return list(cells[: last_filled + 1])


def _header_index(top: Sequence[Sequence[str]], is_column_name: Callable[[str], bool]) -> int | None:
    """Find the header among the first rows. A row with only one known name must be wider than all above it."""
    filled = [sum(map(bool, cells)) for cells in top]
    for index, cells in enumerate(top):
        known = sum(is_column_name(cell.lower()) for cell in cells if cell)
        is_widest_yet = all(above < filled[index] for above in filled[:index])
        is_a_title = filled[index] == 1 and min(filled[index + 1 :], default=0) > 1
        if known > 1 or (known and is_widest_yet and not is_a_title):
            return index
    return None


def _width(sample: Sequence[str], separator: str) -> int:
    """Return the commonest width of a table with no header, without columns at the end that are always blank."""
    rows = [line.split("\t") for line in sample] if separator == "\t" else _csv_rows(sample, separator)
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        return 1
    [(commonest, _)] = widths.most_common(1)
    return max(len(_without_blank_end(row)) for row in rows if len(row) == commonest)


def _quoted_columns(sample: Sequence[str]) -> frozenset[int]:
    """Find the columns of a file with tabs in which every cell is quoted, as spreadsheets and R can save them."""
    rows = [line.split("\t") for line in sample]
    width = max(map(len, rows), default=0)
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    quoted = frozenset(
        index
        for index, cells in enumerate(columns)
        if any(cells) and all(_QUOTED.fullmatch(cell) or _OPEN_QUOTE.fullmatch(cell) for cell in cells if cell)
    )
    is_enough_to_tell = len(rows) > 2 or len(quoted) == width
    return quoted if is_enough_to_tell else frozenset()


class _Lookahead:
    """Lines, of which the next one with any text can be seen before it is taken."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self._lines = lines
        self._waiting: list[Line] = []

    def __iter__(self) -> "_Lookahead":
        return self

    def __next__(self) -> Line:
        return self._waiting.pop() if self._waiting else next(self._lines)

    def peek(self) -> str | None:
        """Return the next line with any text. Of the blank lines before it one is kept, to end a paragraph."""
        blank: list[Line] = []
        for line in self:
            if line[1].strip():
                self._waiting += [line, *blank]
                return line[1]
            blank = [line]
        return None


def _rows(
    location: Location, lines: Iterator[Line], dialect: _Dialect, remarks: Counter[str]
) -> Iterator[tuple[int, list[str], int]]:
    """Yield the rows that have anything in them. Refuse one of another width than the table's."""
    remaining = _Lookahead(lines)
    for number, line, offset in remaining:
        cells = line.split(dialect.separator)
        if '"' in line:
            try:
                cells = _cells_with_quotes(line, remaining, dialect, remarks)
            except csv.Error as error:
                raise UserError(
                    f"{location}, line {number:,}, has a quote that is out of place or never closed ({error})."
                ) from None
        if not any(map(str.strip, cells)):
            continue
        if len(cells) != dialect.width and not _fits(cells, dialect.width):
            raise UserError(
                f"{location}, line {number:,}, has {len(cells)} {_SEPARATOR_NAMES[dialect.separator]}-separated "
                f"columns, not {dialect.width}. Mend it, or put quotes around a cell that holds the separator."
            )
        yield number, cells, offset


def _fits(cells: Sequence[str], width: int) -> bool:
    return len(cells) >= width and not any(map(str.strip, cells[width:]))


def _cells_with_quotes(line: str, remaining: _Lookahead, dialect: _Dialect, remarks: Counter[str]) -> list[str]:
    """Cut a line that holds a quote into cells. If the quote goes on, take further lines from `remaining`."""
    plain = line.split(dialect.separator)
    fits = _fits(plain, dialect.width)
    if dialect.separator == "\t" and fits and not _goes_on(plain, remaining, dialect.width):
        return [_unquoted(cell, index in dialect.quoted_columns) for index, cell in enumerate(plain)]
    lines = itertools.chain([line], (text for _, text, _ in remaining))
    reader = csv.reader(
        (f"{text}\n" for text in lines), delimiter=dialect.separator, strict=True, skipinitialspace=True
    )
    try:
        cells = next(reader)
    except csv.Error:
        is_closed_early = reader.line_num == 1 and not any(map(_OPEN_QUOTE.fullmatch, plain))
        if fits and is_closed_early:  # As in: "We won" said the coach
            return plain
        raise
    remarks[JOINED_ROWS] += reader.line_num > 1
    return cells


def _goes_on(cells: Sequence[str], remaining: _Lookahead, width: int) -> bool:
    """Tell whether the last cell opens a quote, and the next line is no row by itself."""
    if not _OPEN_QUOTE.fullmatch(cells[-1]):
        return False
    following = remaining.peek()
    return following is not None and (width == 1 or not _fits(following.split("\t"), width))


def _unquoted(cell: str, is_quoted_column: bool) -> str:
    """Remove quotes that cannot be text: those of a column that has them throughout, or around doubled ones."""
    if (is_quoted_column or '""' in cell[1:-1]) and _QUOTED.fullmatch(cell):
        return cell[1:-1].replace('""', '"')
    return cell
