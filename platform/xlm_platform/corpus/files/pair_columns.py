"""Which columns of a table of bitext hold its two languages, and which its score."""

import itertools
import re
from collections.abc import Sequence

from xlm_models.errors import UserError
from xlm_platform.languages.codes import matching, names_a_language
from xlm_platform.output.quoting import quoted
from xlm_platform.storage.location import Location
from xlm_platform.tables.formats import open_table
from xlm_platform.tables.table import Record, Table

_TRANSLATION = "translation"  # Hugging Face's column of records such as {en: ..., sw: ...}.
_SIDES = [("source", "target"), ("src", "tgt"), ("src", "trg"), ("source_sentence", "target_sentence")]
_SIDES += [("source_text", "target_text"), ("sentence1", "sentence2")]
_SCORES = ("score", "laser_score", "margin", "similarity")
_HEADER_WORDS = {*itertools.chain(*_SIDES), *_SCORES}
_NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE]-?\d+)?")
_CREDIT = re.compile(r"CC[- ]?(BY|0)|©|https?://|attribution", re.IGNORECASE)
_SAMPLE_ROWS = 50
_LONGEST_NAME = 20


def open_bitext(location: Location, languages: Sequence[str], columns: Sequence[str] = ()) -> Table:
    """Open a table whose header, if it has one, names these languages or columns."""
    names = _HEADER_WORDS | {column.lower() for column in columns if not column.isdigit()}

    def is_column_name(cell: str) -> bool:
        if cell in names or len(cell) > _LONGEST_NAME:
            return cell in names
        return bool(matching(cell, languages)) if languages else names_a_language(cell)

    return open_table(location, is_column_name)


def languages_in_header(table: Table) -> list[str]:
    """Return the languages that a table names itself, in its header or in its `translation` records."""
    names = [path.rpartition(".")[2] for path in _text_paths(table, _sample(table))]
    return [name for name in names if names_a_language(name) and name != "id"]


def pair_columns(table: Table, languages: Sequence[str], given: Sequence[str] | None) -> tuple[str, ...]:
    """Return the columns of the two languages, in their order."""
    sample = _sample(table)
    if not sample:
        return ()
    paths = _text_paths(table, sample)
    if given:
        return tuple(_given_column(table, paths, name) for name in given)
    columns = _by_name(table, paths, languages) if table.has_header else _by_content(table, sample)
    if len(columns) != 2:
        raise UserError(
            f"Cannot tell which columns of {table.location} hold {' and '.join(languages)}. It has "
            f"{table.listed_columns}. Write {{path: FILE, languages: [{', '.join(languages)}], columns: [A, B]}}."
        )
    return tuple(columns)


def score_column(table: Table) -> str:
    """Return the column that is called a score, or else the first one of fractions."""
    if named := table.column(*_SCORES):
        return named
    sample = _sample(table)
    for column in table.columns:
        cells = _cells(sample, column)
        if all(map(_NUMBER.fullmatch, cells)) and not all(map(str.isdigit, cells)):
            return column
    raise UserError(f"{table.location} has no column of scores for min_score to act on.")


def _sample(table: Table) -> list[Record]:
    return [record for _, record, _ in itertools.islice(table.rows(table.columns), _SAMPLE_ROWS)]


def _cells(sample: Sequence[Record], column: str) -> list[str]:
    return [cell for record in sample if (cell := str(record.get(column, "")).strip())]


def _text_paths(table: Table, sample: Sequence[Record]) -> list[str]:
    nested = sample[0].get(_TRANSLATION) if sample else None
    if isinstance(nested, dict):
        return [f"{_TRANSLATION}.{key}" for key in nested]
    return [column for column in table.columns if column]


def _given_column(table: Table, paths: Sequence[str], name: str) -> str:
    if name.isdigit() and 1 <= int(name) <= len(table.columns):
        return table.columns[int(name) - 1]
    column = name if name in paths else table.column(name)
    if column is None:
        raise UserError(f"{table.location} has no column {quoted(name)}. It has {table.listed_columns}.")
    return column


def _by_name(table: Table, paths: Sequence[str], languages: Sequence[str]) -> list[str]:
    by_name = {path.rpartition(".")[2].strip(): path for path in paths}
    found = [by_name.get(matching(code, by_name) or "") for code in languages]
    rest = [path for name, path in by_name.items() if path not in found and name.lower() not in ("id", *_SCORES)]
    if found.count(None) == 1 == len(rest):  # One side is known, so the other is too.
        return [path or rest[0] for path in found]
    if any(found):
        return [path for path in found if path]
    return _source_and_target(table)


def _source_and_target(table: Table) -> list[str]:
    for sides in _SIDES:
        columns = [column for side in sides if (column := table.column(side))]
        if len(columns) == 2:
            return columns
    return []


def _by_content(table: Table, sample: Sequence[Record]) -> list[str]:
    """Take the columns of text, without blank ones, numbers, credits, and all after two texts and a score."""
    if len(table.columns) <= 2:
        return table.columns
    texts: list[str] = []
    for column in table.columns:
        cells = _cells(sample, column)
        if 2 * len(cells) < len(sample):
            continue
        if all(map(_NUMBER.fullmatch, cells)):
            if len(texts) == 2:
                break
        elif len(texts) < 2 or not all(map(_CREDIT.search, cells)):
            texts.append(column)
    return texts
