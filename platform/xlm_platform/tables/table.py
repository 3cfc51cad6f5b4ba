"""What the reader of each format gives."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from xlm_platform.output.quoting import shown
from xlm_platform.storage.location import Location

Record = Mapping[str, Any]
Row = tuple[int, Record, int]  # Its number from 1, its values, and how far into the stored file the reading has come.
ABSENT: Any = object()


@dataclass(frozen=True)
class Table:
    """A file whose rows can be read once, in bounded memory."""

    location: Location
    columns: list[str]  # Without a header they are called 1, 2 and so on.
    rows: Callable[[Collection[str]], Iterator[Row]]  # It takes the columns that are needed, and may give others too.
    unit: str = "line"  # What the number of a row counts.
    has_header: bool = True
    class_names: dict[str, list[str]] = field(default_factory=dict)  # What the integers in a column stand for.
    remarks: Counter[str] = field(default_factory=Counter)  # Lines that were skipped or joined, once all is read.

    def place(self, number: int) -> str:
        return f"{self.location}, {self.unit} {number:,},"

    @property
    def listed_columns(self) -> str:
        return shown(", ".join(self.columns))

    def column(self, *names: str) -> str | None:
        """Return the table's spelling of the first of the names that it has, in any letter case."""
        return find_column(self.columns, names)


def find_column(columns: Collection[str], names: Iterable[str]) -> str | None:
    """Return the column that the first of the names means, in any letter case."""
    for name in names:
        if name in columns:
            return name
        for column in columns:
            if column.strip().lower() == name.lower():
                return column
    return None


def value_of(record: Any, name: str) -> Any:
    """Return a record's value, or ABSENT. Dots lead into nested records."""
    if name in record:
        return record[name]
    for key in name.split("."):
        record = record.get(key, ABSENT) if isinstance(record, dict) else ABSENT
    return record
