"""Stream the rows of a Parquet file in batches of bounded size. A file of 2 kB can unpack to gigabytes."""

from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from xlm_models.errors import UserError
from xlm_platform.storage.lines import BLOCK_BYTES, MAX_DOCUMENT_BYTES, opened
from xlm_platform.storage.location import Location

_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 27
_FEW_BATCHES = 128  # So many take less time than reading a row group's dictionary twice.
# pyarrow unpacks a whole page at once, and tells only the size of all the pages of a row group together.
_LARGE_GROUP_BYTES = 1 << 28
_MOST_COMPRESSION = 100  # Text shrinks to about a fifth.


def parquet_rows(location: Location, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, Any], int]]:
    """Yield each row's number, those of the `wanted` columns that it has, and about how far into the file it lies."""
    number = 0
    try:
        with opened(location) as source:
            table = _open(source)
            columns = [name for name in table.schema_arrow.names if name in wanted]
            file_size = source.size()
            row_count = table.metadata.num_rows
            for group in range(table.num_row_groups):
                chunks = _chunks(table, group, columns)
                rows = table.metadata.row_group(group).num_rows
                _check_group(chunks, rows, f"{location}, from row {number + 1:,} on,")
                batch_rows = _batch_rows(source, table, group, chunks)
                for batch in table.iter_batches(batch_rows, [group], columns, use_threads=False):
                    for row in batch.to_pylist():
                        number += 1
                        yield number, row, file_size * number // row_count
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read {location} past row {number:,}: {error}. If it is cut off, fetch it again."
        ) from None


def _open(source: pa.NativeFile, **options: Any) -> parquet.ParquetFile:
    return parquet.ParquetFile(source, buffer_size=BLOCK_BYTES, pre_buffer=False, **options)


def _chunks(table: parquet.ParquetFile, group: int, columns: list[str]) -> list[parquet.ColumnChunkMetaData]:
    """Return what the footer says about the columns in one row group. A nested column has several chunks."""
    metadata = table.metadata.row_group(group)
    prefixes = tuple(f"{name}." for name in columns)
    chunks = map(metadata.column, range(metadata.num_columns))
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]


def _check_group(chunks: list[parquet.ColumnChunkMetaData], rows: int, place: str) -> None:
    """Refuse a row group that the footer shows to be too large, before any of it is unpacked."""
    for chunk in chunks:
        size = chunk.total_uncompressed_size
        if rows and size > rows * MAX_DOCUMENT_BYTES:
            raise UserError(f"{place} has rows of over {MAX_DOCUMENT_BYTES >> 20} MiB. Split them.")
        if size > max(_LARGE_GROUP_BYTES, _MOST_COMPRESSION * chunk.total_compressed_size):
            raise UserError(
                f"{place} has a row group that unpacks to over {_LARGE_GROUP_BYTES >> 20} MiB, and to over "
                f"{_MOST_COMPRESSION} times its size. Write the file with smaller row groups."
            )


def _batch_rows(
    source: pa.NativeFile, table: parquet.ParquetFile, group: int, chunks: list[parquet.ColumnChunkMetaData]
) -> int:
    """Return how many rows fit in a batch, even if each of them repeats the longest value of its column."""
    rows = max(1, table.metadata.row_group(group).num_rows)
    row_bytes = 1
    for chunk in chunks:
        size = chunk.total_uncompressed_size
        if size * rows <= _FEW_BATCHES * _BATCH_BYTES:
            row_bytes += size  # No value is longer than all of them together.
        elif "DELTA_BYTE_ARRAY" in chunk.encodings:  # A value may repeat the one before it.
            row_bytes += min(size, MAX_DOCUMENT_BYTES)
        elif chunk.has_dictionary_page:
            row_bytes += size // rows + _dictionary_bytes(source, table, group, chunk.path_in_schema)
        else:
            row_bytes += size // rows
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))


def _dictionary_bytes(source: pa.NativeFile, table: parquet.ParquetFile, group: int, column: str) -> int:
    """Return the size of a column's dictionary, which comes whole with its first row."""
    encoded = _open(source, metadata=table.metadata, read_dictionary=[column])
    return next(encoded.iter_batches(1, [group], [column], use_threads=False)).get_total_buffer_size()
