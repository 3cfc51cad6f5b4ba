"""One reader for each format. Each streams a file as blocks of raw lines."""

import re
from collections.abc import Callable, Iterator

from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.corpus.read.pairs import read_opus, read_pair_table
from xlm_platform.corpus.read.records import read_escaped_table, read_table
from xlm_platform.corpus.read.wiki import read_wiki
from xlm_platform.storage.lines import TextBlock, read_blocks

_LINE_NUMBER = re.compile(rb"^\d+\t")
_MERGED_VERSE = b"<range>"  # In eBible: this verse was translated together with the one before it.


def read_text(file: RawFile) -> Iterator[TextBlock]:
    for block in read_blocks(file.location):
        yield TextBlock(block.lines, block.offset)


def read_numbered(file: RawFile) -> Iterator[TextBlock]:
    """Read plain text whose lines begin with a number and a tab."""
    for block in read_blocks(file.location):
        yield TextBlock([_LINE_NUMBER.sub(b"", line) for line in block.lines], block.offset)


def read_verses(file: RawFile) -> Iterator[TextBlock]:
    """Read plain text with a line for each verse."""
    for block in read_blocks(file.location):
        yield TextBlock([line for line in block.lines if line.strip() != _MERGED_VERSE], block.offset)


# The keys are part of stored stamps.
READERS: dict[str, Callable[[RawFile], Iterator[TextBlock]]] = {
    "text": read_text,
    "numbered": read_numbered,
    "verses": read_verses,
    "jsonl": read_table,
    "parquet": read_table,
    "table": read_table,
    "escaped jsonl": read_escaped_table,
    "wiki": read_wiki,
    "opus": read_opus,
    "tsv": read_pair_table,
}
