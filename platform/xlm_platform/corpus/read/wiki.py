"""Read WikiExtractor's pages in either of its forms, without their titles and leftover markup."""

import re
from collections.abc import Iterator
from xml.sax.saxutils import unescape

from xlm_models.errors import UserError
from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.corpus.read.records import Document, document_blocks, encoded, text_of
from xlm_platform.languages.codes import check_code
from xlm_platform.storage.lines import MAX_DOCUMENT_BYTES, TextBlock, numbered_lines, read_blocks
from xlm_platform.storage.location import Location
from xlm_platform.tables.json_records import json_lines
from xlm_platform.tables.table import Row, Table

_HOST = re.compile(r"https?://([\w-]+)\.wik[a-z]+\.org/")
_LINE_BREAK = re.compile(r"</?br ?/?>", re.IGNORECASE)
_TAGS = "poem|templatestyles|ref|references|nowiki|section|onlyinclude|includeonly|noinclude|mapframe|indicator"
_MARKUP = re.compile(rf"</?(?:{_TAGS})(?:\s[^<>\n]{{0,500}})?/?>|__[A-Z]{{3,30}}__")


def read_wiki(file: RawFile) -> Iterator[TextBlock]:
    return document_blocks(file, _documents(file))


def _documents(file: RawFile) -> Iterator[Document]:
    first_line = next((line for _, line, _ in numbered_lines(file.location) if line.strip()), b"")
    read_pages = json_lines if first_line.startswith(b"{") else _doc_elements
    table = Table(file.location, ["url", "text"], lambda _: read_pages(file.location))
    for number, page, offset in table.rows(table.columns):
        host = None if file.languages else _HOST.match(str(page.get("url")))
        language = check_code(host[1], table.place(number)) if host else ""
        text = _without_title(text_of(page, "text", table, number), page.get("title"))
        yield language, encoded(_without_markup(unescape(text)), table, number), offset


def _without_title(text: str, title: object) -> str:
    """Drop the title that older versions put at the top of the text too."""
    first_line, _, rest = text.partition("\n")
    return rest if first_line == title else text


def _without_markup(text: str) -> str:
    return _MARKUP.sub("", _LINE_BREAK.sub(" ", text))


def _doc_elements(location: Location) -> Iterator[Row]:
    opened_at = 0
    url = ""
    body: list[bytes] = []
    for block in read_blocks(location):
        for number, line in enumerate(block.lines, block.first):
            if opened_at and line.strip() == b"</doc>":
                yield opened_at, {"url": url, "text": b"\n".join(body[1:]).decode()}, block.offset
                opened_at = 0
            elif opened_at:
                body.append(line)
            elif line.startswith(b"<doc "):
                opened_at = number
                url = line.partition(b' url="')[2].decode()
                body = []
            elif line.strip():
                raise UserError(f"{location}, line {number:,}, is outside any <doc>. Run WikiExtractor again.")
        if opened_at and sum(map(len, body)) + len(body) > MAX_DOCUMENT_BYTES:
            raise UserError(
                f"{location}, line {opened_at:,}, opens a <doc> that is not closed within "
                f"{MAX_DOCUMENT_BYTES >> 20} MiB. Run WikiExtractor again."
            )
    if opened_at:
        raise UserError(f"{location} ends inside the <doc> of line {opened_at:,}. If it is cut off, extract it again.")
