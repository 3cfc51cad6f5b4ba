"""Open a table in whichever format its name says."""

from collections.abc import Callable

from xlm_platform.storage.lines import suffix_of
from xlm_platform.storage.location import Location
from xlm_platform.tables.delimited import open_delimited
from xlm_platform.tables.json_records import open_json
from xlm_platform.tables.table import Table

JSON_SUFFIXES = ("jsonl", "ndjson", "json")
RECORD_SUFFIXES = (*JSON_SUFFIXES, "parquet", "arrow")
DELIMITED_SUFFIXES = ("tsv", "csv")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *RECORD_SUFFIXES)


def open_table(location: Location, is_column_name: Callable[[str], bool]) -> Table:
    """Open a table. Any other suffix than those of JSON, Parquet and Arrow means text with separators.

    Such text has a header if `is_column_name` recognises one of its cells, which it gets in lower case.
    """
    suffix = suffix_of(location.base_name)
    if suffix in JSON_SUFFIXES:
        return open_json(location)
    if suffix in ("parquet", "arrow"):
        from xlm_platform.tables import arrow  # Parquet takes a while to import.

        return arrow.open_parquet(location) if suffix == "parquet" else arrow.open_arrow(location)
    return open_delimited(location, is_column_name)
