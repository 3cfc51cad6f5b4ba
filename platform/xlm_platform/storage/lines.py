"""Stream the lines of a UTF-8 file, compressed or not. Every fault is refused with its place."""

import io
import itertools
import lzma
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa

from xlm_models.errors import UserError
from xlm_platform.storage.location import Location

MAX_LINE_BYTES = 1 << 25  # Cleaning a line can take over twenty times its size.
MAX_DOCUMENT_BYTES = 1 << 24  # For a row of Parquet or a <doc>, which are no lines.
BLOCK_BYTES = 1 << 22
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd"}
_COMPRESSED = re.compile(r"\.(xz|gz|bz2|zstd?)$", re.IGNORECASE)
_BOM = "\ufeff".encode()
_MOST_STRAY_CRS = 9  # In a file that is one line, closed by LF.


@dataclass(frozen=True)
class Lines:
    lines: list[bytes]
    first: int  # The first line's number, from 1.
    offset: int  # How far into the file, as it is stored, the reading has come.


@dataclass(frozen=True)
class TextBlock:
    """What every reader gives."""

    lines: list[bytes]
    offset: int
    language: str = ""  # If the records name it.
    lengths: list[int] | None = None  # Each document's lines. None: blank lines end documents.
    translations: list[bytes] | None = None  # Of each line.
    remarks: dict[str, int] = field(default_factory=dict)  # How many rows were skipped or joined, and why.


def uncompressed(name: str) -> str:
    """Return a file's name without .gz and the like."""
    return _COMPRESSED.sub("", name)


def suffix_of(name: str) -> str:
    """Return what follows the last dot of the uncompressed name, in lower case."""
    _, dot, suffix = uncompressed(name).rpartition(".")
    return suffix.lower() if dot else ""


@contextmanager
def opened(location: Location) -> Iterator[pa.NativeFile]:
    try:
        file = location.open()
    except OSError as error:
        raise UserError(f"Cannot open {location}: {os.strerror(error.errno) if error.errno else error}.") from None
    with file:
        yield file


def read_blocks(location: Location) -> Iterator[Lines]:
    """Yield a few megabytes of whole lines at a time.

    LF ends a line, with an optional CR before it. CR alone does so only in a file that has no LF to do it.
    """
    first = 1
    try:
        for block, offset in _raw_blocks(location):
            last_line = block.rfind(b"\n", 0, -1) + 1
            if len(block) - last_line > MAX_LINE_BYTES:
                raise _fault(location, first, block, last_line, f"is over {MAX_LINE_BYTES >> 20} MiB. Split it")
            lines = _split(location, first, block)
            yield Lines(lines, first, offset)
            first += len(lines)
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise UserError(
            f"Cannot read {location} past line {first - 1:,}: {error}. If it is cut off, fetch it again."
        ) from None


def _raw_blocks(location: Location) -> Iterator[tuple[bytes, int]]:
    """Yield blocks that end with a line, or just past the limit for one, each with the offset in the file."""
    size = min(BLOCK_BYTES, MAX_LINE_BYTES)
    with opened(location) as file, _decompressed(file, location.base_name) as stream:
        block = stream.read(size) + stream.readline(MAX_LINE_BYTES + 1)
        if not _lines_end_in_cr(block, is_whole_file=not stream.peek(1)):
            while block:
                yield block, file.tell()
                block = stream.read(size) + stream.readline(MAX_LINE_BYTES + 1)
            return
    with opened(location) as file, _decompressed(file, location.base_name) as stream:
        text = io.TextIOWrapper(stream, "latin-1", newline=None)  # This turns CR into LF, and keeps every other byte.
        while characters := text.read(size) + text.readline(MAX_LINE_BYTES + 1):
            yield characters.encode("latin-1"), file.tell()


def _lines_end_in_cr(first_block: bytes, is_whole_file: bool) -> bool:
    """Tell whether a file has CR and no LF, other than the one that an editor may have added at its end."""
    first_lf = first_block.find(b"\n")
    if first_lf < 0:
        return b"\r" in first_block
    return is_whole_file and first_lf == len(first_block) - 1 and first_block.count(b"\r") > _MOST_STRAY_CRS


def numbered_lines(location: Location) -> Iterator[tuple[int, bytes, int]]:
    """Yield each line's number, the line, and how far into the stored file the reading has come."""
    for block in read_blocks(location):
        yield from zip(itertools.count(block.first), block.lines, itertools.repeat(block.offset))


def read_lines(location: Location) -> Iterator[str]:
    """Yield each line without the white space around it."""
    return (line.decode().strip() for block in read_blocks(location) for line in block.lines)


def _split(location: Location, first: int, block: bytes) -> list[bytes]:
    try:
        text = block.decode()
    except UnicodeDecodeError as error:
        column = error.start - block.rfind(b"\n", 0, error.start)
        raise _fault(location, first, block, error.start, f"is not UTF-8 at byte {column}. Save it as UTF-8") from None
    if (place := block.find(b"\0")) >= 0:
        raise _fault(location, first, block, place, "holds NUL bytes. Save it as UTF-8 text without them")
    if "\ufeff" in text:  # On any line: files get concatenated.
        block = block.removeprefix(_BOM).replace(b"\n" + _BOM, b"\n")
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n")
    lines = block.split(b"\n")
    return lines if lines[-1] else lines[:-1]


def _fault(location: Location, first: int, block: bytes, place: int, problem: str) -> UserError:
    number = first + block.count(b"\n", 0, place)
    return UserError(f"{location}, line {number:,}, {problem}.")


def _decompressed(file: pa.NativeFile, name: str) -> io.BufferedReader:
    suffix = name.lower().rpartition(".")[2]
    if suffix == "xz":  # pyarrow has no xz.
        return io.BufferedReader(lzma.LZMAFile(file), 1 << 20)
    return io.BufferedReader(pa.CompressedInputStream(file, _CODECS[suffix]) if suffix in _CODECS else file, 1 << 20)
