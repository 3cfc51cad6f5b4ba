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
    """Return the lines in NFC and with single spaces between words, and their hashes.

    Lines that differ only in what NFKC changes, or in spaces and punctuation, can get the same tokens. So they hash
    alike, and are held out together.
    """
    text = _as_strings(lines)
    suspects = pc.indices_nonzero(pc.match_substring_regex(text, _may_change())).to_numpy()
    if not len(suspects):
        return text, _hash_letters(lines)

    composed = list(lines)  # In NFC, which is stored.
    folded = list(lines)  # In NFKC, which is hashed.
    for index in suspects.tolist():
        line = unicodedata.normalize("NFC", lines[index].decode())
        may_have_spare_spaces = not line.isprintable() or "  " in line or line[0] == " " or line[-1] == " "
        if may_have_spare_spaces:
            line = " ".join(line.split())
        composed[index] = line.encode()
        folded[index] = unicodedata.normalize("NFKC", line).encode()
    return _as_strings(composed), _hash_letters(folded)


def _as_strings(lines: list[bytes]) -> pa.Array:
    return pa.array(lines, pa.binary()).view(pa.string())


def _hash_letters(lines: list[bytes]) -> np.ndarray:
    """Hash each line without its spaces and punctuation. They are stripped from all lines at once, for speed."""
    block = b"\n".join(lines)
    for pattern in _WIDE_PUNCTUATION:
        block = pattern.sub(b"", block)
    letters = block.translate(None, _ASCII_PUNCTUATION).split(b"\n")
    return np.fromiter(map(xxhash.xxh3_64_intdigest, letters), np.uint64, len(lines))


def cut(line: bytes, most: int) -> Iterator[bytes]:
    """Cut a line of UTF-8 into parts of at most `most` bytes: at a space if it can, and else between characters."""
    start = 0
    while len(line) - start > most:
        end = line.rfind(b" ", start + most // 2, start + most + 1)
        if end < 0:
            end = start + most
            while line[end] & 0xC0 == 0x80:  # This byte continues a character.
                end -= 1
        if part := line[start:end].strip():
            yield part
        start = end
    yield line[start:].strip()


@functools.cache
def _may_change() -> str:
    """Build a pattern that finds spare spaces, and whatever fails Unicode's quick check for NFKC."""
    unstable = set(_JAMO_THAT_JOIN)  # One of these is enough for a line to change.
    marks = set()  # Two of these in a row may be put in another order.
    for point in range(_LAST_CHANGED):
        character = chr(point)
        if unicodedata.combining(character):
            marks.add(point)
        if parts := unicodedata.decomposition(character).split():
            if not unicodedata.is_normalized("NFKC", character):
                unstable.add(point)
            elif len(parts) == 2:  # It composes with what precedes it.
                unstable.add(int(parts[1], 16))
        if character.isspace() and character != " ":
            unstable.add(point)
    return rf"^ | $|  |{_character_class(unstable)}|{_character_class(marks)}{{2}}"


def _character_class(points: set[int]) -> str:
    escapes = "".join(rf"\x{{{point:x}}}" for point in sorted(points))
    return f"[{escapes}]"
