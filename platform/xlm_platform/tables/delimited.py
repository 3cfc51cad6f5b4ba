"""Tables as text with separators: which separator a file has, where its header is, and what its quotes mean.

With commas, semicolons or bars, quotes are CSV's. Files with tabs are published both with and without quoting, and
in the second kind a quote is just text. So there a line that has the table's width is one row, whatever it holds.
"""

import copy
import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from xlm_models.errors import UserError
from xlm_platform.storage.lines import MAX_LINE_BYTES, Lines, read_blocks, suffix_of
from xlm_platform.storage.location import Location
from xlm_platform.tables.table import Row, Table

TITLE_LINES = "lines above the table, skipped"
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
    sample = [line for line in sample if line[1].strip(f'{separator}" ')] or sample
    top = [_cells_alone(text, separator) for _, text, _ in sample[:_MOST_TITLE_LINES]]
    header_index = _header_index(top, is_column_name)
    remarks = Counter[str]()
    if header_index is None:
        titles = _title_count([text for _, text, _ in sample], separator)
        body = sample[titles:]
        lines_above = body[0][0] - 1
        columns = [str(number + 1) for number in range(_width([text for _, text, _ in body], separator))]
    else:
        titles = header_index
        body = sample[header_index + 1 :]
        lines_above = sample[header_index][0]
        columns = _without_blank_end(top[header_index])
    remarks[TITLE_LINES] = titles
    quoted = _quoted_columns([text for _, text, _ in body]) if separator == "\t" else frozenset()
    dialect = _Dialect(separator, len(columns), quoted)

    def rows(_: object) -> Iterator[Row]:
        remarks[JOINED_ROWS] = 0
        lines = itertools.islice(_lines(location), lines_above, None)
        return _Rows(location, lines, dialect, remarks).records(columns)

    return Table(location, columns, rows, has_header=header_index is not None, remarks=remarks)


def _lines(location: Location) -> Iterator[Line]:
    return itertools.chain.from_iterable(map(_decoded, read_blocks(location)))


def _decoded(block: Lines) -> Iterator[Line]:
    texts = b"\n".join(block.lines).decode().replace("\r", " ").split("\n")
    return zip(itertools.count(block.first), texts, itertools.repeat(block.offset))


def _separator(sample: Sequence[str], suffix: str) -> str:
    """Choose the separator that cuts the most rows into one width. Tabs go first, since text seldom holds any."""
    with_tabs = [line.split("\t") for line in sample]
    if _share_of_one_width(with_tabs) >= 0.5:
        return "\t"
    usual = "," if suffix == "csv" else "\t"
    shares = {separator: _share_of_one_width(_csv_rows(sample, separator)) for separator in (usual, *_SEPARATOR_NAMES)}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] >= 0.5 else usual


def _share_of_one_width(rows: Sequence[Sequence[str]]) -> float:
    """Return the share of the rows that have the commonest width above one."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(widths.values()) / len(rows) if widths else 0.0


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


def _title_count(sample: Sequence[str], separator: str) -> int:
    """Count the lines above a table with no known header: those without the separator, and Excel's `sep=;`."""
    for index, line in enumerate(sample[:_MOST_TITLE_LINES]):
        if separator in line and line != f"sep={separator}":
            return index
    return 0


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


class _Rows:
    """Cuts lines into the rows that have anything in them, and refuses one of another width than the table's."""

    def __init__(self, location: Location, lines: Iterator[Line], dialect: _Dialect, remarks: Counter[str]) -> None:
        self._location = location
        [self._lines] = itertools.tee(lines, 1)  # A copy of this can look ahead.
        self._dialect = dialect
        self._remarks = remarks
        self._taken: list[str] = []  # The line that the CSV parser is to begin with.
        self._parser = csv.reader(self._feed(), delimiter=dialect.separator, strict=True, skipinitialspace=True)

    def records(self, columns: Sequence[str]) -> Iterator[Row]:
        separator = self._dialect.separator
        width = self._dialect.width
        for number, line, offset in self._lines:
            cells = self._cells_with_quotes(line, number) if '"' in line else line.split(separator)
            if not (cells[0].strip() or any(map(str.strip, cells))):
                continue
            if len(cells) != width and not self._fits(cells):
                raise UserError(
                    f"{self._location}, line {number:,}, has {len(cells)} {_SEPARATOR_NAMES[separator]}-separated "
                    f"columns, not {width}. Mend it, or put quotes around a cell that holds the separator."
                )
            yield number, dict(zip(columns, cells)), offset  # noqa: B905 (the keyword costs a tenth of the time)

    def _feed(self) -> Iterator[str]:
        """Give the parser the line that was taken, and the following ones for as long as a quote stays open."""
        while True:
            if self._taken:
                yield self._taken.pop()
            elif following := next(self._lines, None):
                yield f"{following[1]}\n"
            else:
                return

    def _cells_with_quotes(self, line: str, number: int) -> list[str]:
        if self._dialect.separator == "\t":
            cells = line.split("\t")
            if self._fits(cells) and not self._goes_on(cells):
                return [_unquoted(cell, index in self._dialect.quoted_columns) for index, cell in enumerate(cells)]
        self._taken.append(f"{line}\n")
        lines_before = self._parser.line_num
        try:
            cells = next(self._parser)
        except csv.Error as error:
            cells = line.split(self._dialect.separator)
            is_closed_early = self._parser.line_num == lines_before + 1 and not any(map(_OPEN_QUOTE.fullmatch, cells))
            if not (is_closed_early and self._fits(cells)):  # That would be text, as in: "We won" said the coach
                raise UserError(
                    f"{self._location}, line {number:,}, has a quote that is out of place or never closed ({error})."
                ) from None
        if self._parser.line_num > lines_before + 1:
            self._remarks[JOINED_ROWS] += 1
        return cells

    def _fits(self, cells: Sequence[str]) -> bool:
        width = self._dialect.width
        return len(cells) == width or (len(cells) > width and not any(map(str.strip, cells[width:])))

    def _goes_on(self, cells: Sequence[str]) -> bool:
        """Tell whether the last cell opens a quote, and the next line with any text is no row by itself."""
        if not _OPEN_QUOTE.fullmatch(cells[-1]):
            return False
        ahead = itertools.islice(copy.copy(self._lines), _SAMPLE_LINES)
        following = next((text for _, text, _ in ahead if text.strip()), None)
        return following is not None and (self._dialect.width == 1 or not self._fits(following.split("\t")))


def _unquoted(cell: str, is_quoted_column: bool) -> str:
    """Remove quotes that cannot be text: those of a column that has them throughout, or around doubled ones."""
    if (is_quoted_column or '""' in cell[1:-1]) and _QUOTED.fullmatch(cell):
        return cell[1:-1].replace('""', '"')
    return cell
