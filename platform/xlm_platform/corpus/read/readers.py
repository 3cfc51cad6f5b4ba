"""One reader for each format. Each streams a file as blocks of raw lines."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from xml.sax.saxutils import unescape

from xlm_models.errors import UserError
from xlm_platform.corpus.files.sources import HOW_TO_NAME, RawFile
from xlm_platform.corpus.read.pairs import read_opus, read_tsv
from xlm_platform.languages.codes import check_code
from xlm_platform.output.quoting import shown
from xlm_platform.storage.lines import (
    BLOCK_BYTES,
    MAX_DOCUMENT_BYTES,
    MAX_LINE_BYTES,
    TextBlock,
    numbered_lines,
    read_blocks,
)
from xlm_platform.storage.location import Location

TEXT_FIELDS = ("text", "content")
LANGUAGE_FIELDS = ("language", "lang", "language_code", "lang_code", "metadata.language")
MAX_LANGUAGES = 10_000
_WIKI_HOST = re.compile(r"https?://([\w-]+)\.wik[a-z]+\.org/")

Document = tuple[str, bytes, int]  # Its language or "", its text, and how far the reading has come.


def read_text(file: RawFile) -> Iterator[TextBlock]:
    return (TextBlock(block.lines, block.offset) for block in read_blocks(file.location))


def read_jsonl(file: RawFile) -> Iterator[TextBlock]:
    return _blocks(file, _documents(file, json_records(file.location), "line", MAX_LINE_BYTES))


def read_parquet(file: RawFile) -> Iterator[TextBlock]:
    from xlm_platform.corpus.read.parquet import parquet_rows  # Parquet takes a while to import.

    fields = [field for field in (file.text_field, file.language_field, *TEXT_FIELDS, *LANGUAGE_FIELDS) if field]
    rows = parquet_rows(file.location, {*fields, *(field.partition(".")[0] for field in fields)})
    return _blocks(file, _documents(file, rows, "row", MAX_DOCUMENT_BYTES))


def read_wiki(file: RawFile) -> Iterator[TextBlock]:
    """WikiExtractor's pages in either of its forms, without their titles."""
    first = next((line for _, line, _ in numbered_lines(file.location) if line.strip()), b"")
    pages = json_records(file.location) if first.startswith(b"{") else _doc_elements(file.location)

    def documents() -> Iterator[Document]:
        for number, page, offset in pages:
            host = None if file.languages else _WIKI_HOST.match(str(page.get("url")))
            language = check_code(host[1], f"{file.location}, line {number:,},") if host else ""
            _, text = _document(file, page, "text", None, "line", number)
            yield language, unescape(text.decode()).encode(), offset

    return _blocks(file, documents())


READERS: dict[str, Callable[[RawFile], Iterator[TextBlock]]] = {
    "text": read_text,
    "jsonl": read_jsonl,
    "parquet": read_parquet,
    "wiki": read_wiki,
    "opus": read_opus,
    "tsv": read_tsv,
}


def json_records(location: Location) -> Iterator[tuple[int, Mapping[str, Any], int]]:
    for number, line, offset in numbered_lines(location):
        if line.strip():
            try:
                if not isinstance(record := json.loads(line, strict=False), dict):
                    raise ValueError("it is no object")
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise UserError(
                    f"{location}, line {number:,}, is not a line of JSON ({reason}). Mend or delete it."
                ) from None
            yield number, record, offset


def _doc_elements(location: Location) -> Iterator[tuple[int, Mapping[str, Any], int]]:
    opened_at, url, body = 0, "", list[bytes]()
    for block in read_blocks(location):
        for number, line in enumerate(block.lines, block.first):
            if not opened_at:
                if line.startswith(b"<doc "):
                    opened_at, url, body = number, line.partition(b' url="')[2].decode(), []
                elif line.strip():
                    raise UserError(f"{location}, line {number:,}, is outside any <doc>. Run WikiExtractor again.")
            elif line.strip() == b"</doc>":
                yield opened_at, {"url": url, "text": b"\n".join(body[1:]).decode()}, block.offset
                opened_at = 0
            else:
                body.append(line)
        if opened_at and sum(map(len, body)) + len(body) > MAX_DOCUMENT_BYTES:
            raise UserError(
                f"{location}, line {opened_at:,}, opens a <doc> that is not closed within "
                f"{MAX_DOCUMENT_BYTES >> 20} MiB. Run WikiExtractor again."
            )
    if opened_at:
        raise UserError(f"{location} ends inside the <doc> of line {opened_at:,}. If it is cut off, extract it again.")


def _documents(
    file: RawFile, records: Iterable[tuple[int, Mapping[str, Any], int]], unit: str, max_bytes: int
) -> Iterator[Document]:
    """The first record decides which of the usual fields hold the text and the language."""
    text_field, language_field = None, None
    checked_codes = set()
    for number, record, offset in records:
        if not text_field:
            text_field = file.text_field or next((name for name in TEXT_FIELDS if name in record), TEXT_FIELDS[0])
            if not file.languages:
                usual = (name for name in LANGUAGE_FIELDS if _field(record, name) is not ...)
                language_field = file.language_field or next(usual, None)
        language, text = _document(file, record, text_field, language_field, unit, number)
        if len(text) > max_bytes:
            raise UserError(f"{file.location}, {unit} {number:,}, is over {max_bytes >> 20} MiB. Split it.")
        if language not in checked_codes:
            checked_codes.add(check_code(language, f"{file.location}, {unit} {number:,},"))
        yield language, text, offset


def _document(
    file: RawFile, record: Mapping[str, Any], text_field: str, language_field: str | None, unit: str, number: int
) -> tuple[str, bytes]:
    text, language = _field(record, text_field), _field(record, language_field) if language_field else ""
    if isinstance(language, list) and language:  # HPLT lists candidates, the likeliest first.
        language = language[0]
    if not isinstance(text, str | None):
        raise UserError(
            f"{file.location}, {unit} {number:,}, has no text under {text_field!r}. "
            f"Its fields are {shown(', '.join(record))}. Name the right one: [{{path: PATH, text_field: NAME}}]."
        )
    if language_field and not (isinstance(language, str) and language.strip()):
        raise UserError(
            f"{file.location}, {unit} {number:,}, has no language under {language_field!r}. "
            f"Its fields are {shown(', '.join(record))}. "
            "Write [{path: PATH, language_field: NAME}] or [{path: PATH, language: CODE}]."
        )
    try:
        return str(language).strip(), (text or "").replace("\0", " ").removeprefix("\ufeff").encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{file.location}, {unit} {number:,}, holds half of a surrogate pair, which is no text. Mend or delete it."
        ) from None


def _field(record: Any, name: str) -> Any:
    """`...` if there is none. Dots lead into nested records."""
    for key in [name] if name in record else name.split("."):
        record = record.get(key, ...) if isinstance(record, dict) else ...
    return record


def _blocks(file: RawFile, documents: Iterable[Document]) -> Iterator[TextBlock]:
    waiting: dict[str, list[bytes]] = defaultdict(list)
    seen, size, offset = set(), 0, 0

    def flush() -> Iterator[TextBlock]:
        for language, texts in waiting.items():
            yield TextBlock(b"\n".join(texts).split(b"\n"), offset, language, [text.count(b"\n") + 1 for text in texts])
        waiting.clear()

    for language, text, offset in documents:  # noqa: B007 (`flush` reads the offset)
        if not (language or file.languages or file.guess):
            raise UserError(f"Neither the path nor the records of {file.location} name a language. {HOW_TO_NAME}")
        seen.add(language)
        if len(seen) > MAX_LANGUAGES:
            raise UserError(
                f"{file.location} names over {MAX_LANGUAGES:,} languages. Is its language_field the right one?"
            )
        waiting[language].append(text)
        if (size := size + len(text) + 64) >= BLOCK_BYTES:
            yield from flush()
            size = 0
    yield from flush()
