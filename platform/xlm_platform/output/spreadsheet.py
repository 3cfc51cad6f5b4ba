"""A table as a CSV file that a spreadsheet opens as it is."""

import csv
import io
from collections.abc import Iterable


def as_csv(rows: Iterable[Iterable[str | float | None]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return "\ufeff" + text.getvalue()  # Without the mark, Excel does not take it for UTF-8.


def _cell(value: str | float | None) -> str | float | None:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    starts_like_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if starts_like_formula else value
