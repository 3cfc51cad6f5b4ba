"""Read the CC-100 layout: UTF-8, a paragraph a line, and a blank line after each document."""

import io
import lzma
import os
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from xlm_models.errors import UserError
from xlm_platform.storage import Location

MAX_LINE_BYTES = 1 << 28
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}


def read_lines(location: Location) -> Iterator[str]:
    """Each line without the white space around it. Only LF ends a line."""
    number = 0
    try:
        with location.open() as file, _decompressed(file, location.base_name) as stream:
            while raw := stream.readline(MAX_LINE_BYTES + 1):
                number += 1
                if len(raw) > MAX_LINE_BYTES:
                    raise UserError(
                        f"{location}, line {number:,}, is over {MAX_LINE_BYTES >> 20} MiB. Split it into lines."
                    )
                line = raw.decode().removeprefix("\ufeff")  # On any line: files get concatenated.
                if "\0" in line:
                    raise UserError(
                        f"{location}, line {number:,}, holds NUL bytes. Save it as UTF-8 text without them."
                    )
                yield line.strip()
    except UnicodeDecodeError as error:
        raise UserError(
            f"{location}, line {number:,}, is not UTF-8 at byte {error.start + 1}. Save it as UTF-8."
        ) from None
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot open {location}: {os.strerror(error.errno or 0)}.") from None
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise UserError(
            f"Cannot read {location} past line {number:,}: {error}. If it is cut off, fetch it again."
        ) from None


def _decompressed(file: pa.NativeFile, name: str) -> IO[bytes]:
    suffix = name.lower().rpartition(".")[2]
    if suffix == "xz":  # pyarrow has no xz.
        return io.BufferedReader(lzma.LZMAFile(file), 1 << 20)
    return io.BufferedReader(pa.CompressedInputStream(file, _CODECS[suffix]) if suffix in _CODECS else file, 1 << 20)


def cut(line: bytes, most: int) -> Iterator[bytes]:
    """Parts of at most `most` bytes of UTF-8, cut at a space if there is one, and else between characters."""
    start = 0
    while len(line) - start > most:
        end = line.rfind(b" ", start + most // 2, start + most + 1)
        if end < 0:
            end = start + most
            while line[end] & 0xC0 == 0x80:
                end -= 1
        if part := line[start:end].strip():
            yield part
        start = end
    yield line[start:].strip()
