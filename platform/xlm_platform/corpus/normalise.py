"""Give lines one form, whatever saved them, and hash them. Most lines have that form already, and are not touched."""

import functools
import re
import unicodedata
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

_LAST_CHANGED = 0x30000  # Normalisation leaves alone all that lies beyond.
_ASCII_PUNCTUATION = bytes(byte for byte in range(128) if not chr(byte).isalnum() and chr(byte) != "\n")
# In UTF-8: general punctuation with the invisible characters, CJK's, and guillemets and the soft hyphen.
_WIDE_PUNCTUATION = list(map(re.compile, [rb"\xe2\x80.", rb"\xe3\x80[\x80-\x82\x88-\x91]", rb"\xc2[\xab\xad\xbb]"]))
_JAMO_THAT_JOIN = [*range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]


def clean(lines: list[bytes]) -> tuple[pa.Array, np.ndarray]:
    """The lines in NFC, with single spaces between words, and their hashes.

    Lines that differ only in what NFKC changes, or in spaces and punctuation, can get the same tokens. So they hash
    alike, and are held out together.
    """
    text, folded = pa.array(lines, pa.binary()).view(pa.string()), lines
    if len(suspects := pc.indices_nonzero(pc.match_substring_regex(text, _may_change())).to_numpy()):
        lines, folded = list(lines), list(lines)
        for index in suspects.tolist():
            line = unicodedata.normalize("NFC", lines[index].decode())
            if not line.isprintable() or "  " in line or line[0] == " " or line[-1] == " ":
                line = " ".join(line.split())
            lines[index], folded[index] = line.encode(), unicodedata.normalize("NFKC", line).encode()
        text = pa.array(lines, pa.binary()).view(pa.string())
    block = b"\n".join(folded)
    for pattern in _WIDE_PUNCTUATION:
        block = pattern.sub(b"", block)
    letters = block.translate(None, _ASCII_PUNCTUATION).split(b"\n")
    return text, np.fromiter(map(xxhash.xxh3_64_intdigest, letters), np.uint64, len(folded))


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


@functools.cache
def _may_change() -> str:
    """A pattern for spare spaces, and for what fails Unicode's quick check for NFKC."""
    alone, marks = set(_JAMO_THAT_JOIN), set()
    for point in range(_LAST_CHANGED):
        character = chr(point)
        if unicodedata.combining(character):
            marks.add(point)
        if parts := unicodedata.decomposition(character).split():
            if not unicodedata.is_normalized("NFKC", character):
                alone.add(point)
            elif len(parts) == 2:  # It composes with what precedes it.
                alone.add(int(parts[1], 16))
        if character.isspace() and character != " ":
            alone.add(point)
    one_of = ["[" + "".join(rf"\x{{{point:x}}}" for point in sorted(points)) + "]" for points in (alone, marks)]
    return rf"^ | $|  |{one_of[0]}|{one_of[1]}{{2}}"
