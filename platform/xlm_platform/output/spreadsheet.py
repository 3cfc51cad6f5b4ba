"""A table as a CSV file that a spreadsheet opens as it is."""

import csv
import io
from collections.abc import Iterable


def as_csv(rows: Iterable[Iterable[str | float | None]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return "\ufeff" + text.getvalue()  # Without the mark, Excel does not take it for UTF-8.


def _cell(value: str | float | None) -> str | float | None:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r")):
        return f"'{value}"
    return value
