"""Stream the lines of a UTF-8 file, compressed or not. Every fault is refused with its place."""

import io
import itertools
import lzma
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from xlm_models.errors import UserError
from xlm_platform.storage import Location

MAX_LINE_BYTES = 1 << 28
BLOCK_BYTES = 1 << 22
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd"}
_COMPRESSED = re.compile(r"\.(xz|gz|bz2|zstd?)$", re.IGNORECASE)
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_BOM = "\ufeff".encode()


@dataclass(frozen=True)
class Lines:
    lines: list[bytes]
    first: int  # The first line's number, from 1.
    offset: int  # How far into the file, as it is stored, the reading has come.


@dataclass(frozen=True)
class Block:
    """What every reader gives."""

    lines: list[bytes]
    offset: int
    language: str = ""  # If the records name it.
    lengths: list[int] | None = None  # Each document's lines. None: blank lines end documents.
    translations: list[bytes] | None = None  # Of each line.


def uncompressed(name: str) -> str:
    return _COMPRESSED.sub("", name)


@contextmanager
def opened(location: Location) -> Iterator[pa.NativeFile]:
    try:
        file = location.open()
    except OSError as error:
        raise UserError(f"Cannot open {location}: {os.strerror(error.errno) if error.errno else error}.") from None
    with file:
        yield file


def read_blocks(location: Location) -> Iterator[Lines]:
    """A few megabytes of whole lines at a time. Only LF, with an optional CR before it, ends a line."""
    first = 1
    try:
        with opened(location) as file, _decompressed(file, location.base_name) as stream:
            while block := stream.read(min(BLOCK_BYTES, MAX_LINE_BYTES)):
                begun = len(block) - block.rfind(b"\n") - 1
                block += (rest := stream.readline(MAX_LINE_BYTES + 1 - begun))
                if begun + len(rest) > MAX_LINE_BYTES:
                    raise _fault(
                        location, first, block, len(block) - 1, f"is over {MAX_LINE_BYTES >> 20} MiB. Split it"
                    )
                lines = _split(location, first, block)
                yield Lines(lines, first, file.tell())
                first += len(lines)
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise UserError(
            f"Cannot read {location} past line {first - 1:,}: {error}. If it is cut off, fetch it again."
        ) from None


def numbered_lines(location: Location) -> Iterator[tuple[int, bytes, int]]:
    """Each line's number, the line, and the offset."""
    for block in read_blocks(location):
        yield from zip(itertools.count(block.first), block.lines, itertools.repeat(block.offset))


def tab_fields(line: str) -> list[str]:
    """No quoting. But a field that a spreadsheet has quoted, with its own quotes doubled, can be nothing else."""
    fields = line.split("\t")
    if '""' not in line:
        return fields
    return [f[1:-1].replace('""', '"') if '""' in f[1:-1] and _QUOTED.fullmatch(f) else f for f in fields]


def read_lines(location: Location) -> Iterator[str]:
    """Each line without the white space around it."""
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


def _decompressed(file: pa.NativeFile, name: str) -> IO[bytes]:
    suffix = name.lower().rpartition(".")[2]
    if suffix == "xz":  # pyarrow has no xz.
        return io.BufferedReader(lzma.LZMAFile(file), 1 << 20)
    return io.BufferedReader(pa.CompressedInputStream(file, _CODECS[suffix]) if suffix in _CODECS else file, 1 << 20)
