"""The readers of bitext."""

import itertools
import re
from collections.abc import Iterable, Iterator

from xlm_models.errors import UserError
from xlm_platform.corpus.files.sources import RawFile
from xlm_platform.languages.codes import check_code
from xlm_platform.storage.lines import BLOCK_BYTES, TextBlock, numbered_lines, tab_fields

_PAIR_COST = 64  # Short pairs take memory too.


def read_opus(file: RawFile) -> Iterator[TextBlock]:
    def pairs() -> Iterator[tuple[bytes, bytes, int]]:
        counts = [0, 0]
        for both in itertools.zip_longest(*(numbered_lines(side.location) for side in file.files)):
            if None not in both:
                counts = [both[0][0], both[1][0]]
                yield both[0][1], both[1][1], both[0][2]
            elif (extra := both[both[0] is None])[1].strip():  # Blank lines at the end of one file do no harm.
                counts[both[0] is None] = extra[0]
        if counts[0] != counts[1]:
            one, other = (
                f"{side.location} has {count:,} lines" for side, count in zip(file.files, counts, strict=True)
            )
            raise UserError(
                f"{one} and {other}, so they are not aligned. Line N of one must translate line N of the other."
            )

    return _pair_blocks(file, pairs())


def read_tsv(file: RawFile) -> Iterator[TextBlock]:
    """Two columns, or WikiMatrix's three with a score first. No quoting."""

    def pairs() -> Iterator[tuple[bytes, bytes, int]]:
        columns = 0
        for number, line, offset in numbered_lines(file.location):
            fields = [field.encode() for field in tab_fields(line.decode())]
            while len(fields) > (columns or 2) and not fields[-1].strip():
                fields.pop()
            if not line.strip():
                continue
            if not columns:
                columns = 3 if len(fields) == 3 and re.fullmatch(rb"-?\d+(\.\d+)?", fields[0]) else 2
                if sorted(field.decode() for field in fields) == sorted(file.languages):
                    raise UserError(
                        f"{file.location} starts with a header. Delete it; the file's name gives the order."
                    )
            if len(fields) != columns:
                raise UserError(
                    f"{file.location}, line {number:,}, has {len(fields)} tab-separated columns, not {columns}. "
                    "Write source and target, or score, source and target, with no tab inside them."
                )
            yield fields[-2], fields[-1], offset

    return _pair_blocks(file, pairs())


def _pair_blocks(file: RawFile, pairs: Iterable[tuple[bytes, bytes, int]]) -> Iterator[TextBlock]:
    """The side whose code sorts first comes first, so that corpora of either direction add up."""
    for code in file.languages:
        check_code(code, f"The name of {file.location}")
    for some in _batches(pairs):
        first, second, offsets = map(list, zip(*some, strict=True))
        if file.languages[0] > file.languages[1]:
            first, second = second, first
        yield TextBlock(first, offsets[-1], lengths=[1] * len(first), translations=second)


def _batches(pairs: Iterable[tuple[bytes, bytes, int]]) -> Iterator[list[tuple[bytes, bytes, int]]]:
    """Group the pairs that have any text, a few megabytes at a time."""
    batch = []
    size = 0
    for pair in pairs:
        if pair[0].strip() or pair[1].strip():
            batch.append(pair)
            size += len(pair[0]) + len(pair[1]) + _PAIR_COST
            if size >= BLOCK_BYTES:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch
