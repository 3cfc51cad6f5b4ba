"""One reader for each format. Each streams a file as blocks of raw lines."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from xml.sax.saxutils import unescape

import pyarrow as pa

from xlm_models.errors import UserError
from xlm_platform.corpus.formats import BLOCK_BYTES, Block, numbered_lines, opened, read_blocks
from xlm_platform.corpus.pair_readers import read_opus, read_tsv
from xlm_platform.corpus.sources import HOW_TO_NAME, RawFile
from xlm_platform.storage import Location

TEXT_FIELDS = ("text", "content")
LANGUAGE_FIELDS = ("language", "lang", "language_code", "lang_code", "metadata.language")
MAX_LANGUAGES = 10_000
_PARQUET_ROWS = 256
_WIKI_HOST = re.compile(r"https?://([\w-]+)\.wik[a-z]+\.org/")

Document = tuple[str, bytes, int]  # Its language or "", its text, and how far the reading has come.


def read_text(file: RawFile) -> Iterator[Block]:
    return (Block(block.lines, block.offset) for block in read_blocks(file.location))


def read_jsonl(file: RawFile) -> Iterator[Block]:
    return _blocks(file, _documents(file, json_records(file.location), "line"))


def read_parquet(file: RawFile) -> Iterator[Block]:
    return _blocks(file, _documents(file, _parquet_records(file), "row"))


def read_wiki(file: RawFile) -> Iterator[Block]:
    """WikiExtractor's pages in either of its forms, without their titles."""
    first = next((line for _, line, _ in numbered_lines(file.location) if line.strip()), b"")
    pages = json_records(file.location) if first.startswith(b"{") else _doc_elements(file.location)

    def documents() -> Iterator[Document]:
        for number, page, offset in pages:
            host = None if file.languages else _WIKI_HOST.match(str(page.get("url")))
            _, text = _document(file, page, "text", None, f"line {number:,}")
            yield host[1] if host else "", unescape(text.decode()).encode(), offset

    return _blocks(file, documents())


READERS: dict[str, Callable[[RawFile], Iterator[Block]]] = {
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


def _parquet_records(file: RawFile) -> Iterator[tuple[int, Mapping[str, Any], int]]:
    from pyarrow import parquet

    number = 0
    try:
        with opened(file.location) as source:
            table = parquet.ParquetFile(source, buffer_size=BLOCK_BYTES, pre_buffer=False)
            fields = (file.text_field, file.language_field, *TEXT_FIELDS, *LANGUAGE_FIELDS)
            columns = [
                name for name in table.schema_arrow.names if any(f and name in (f, f.split(".")[0]) for f in fields)
            ]
            unread = dict.fromkeys(table.schema_arrow.names)  # So that a message can list them.
            for batch in table.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False):
                for record in batch.to_pylist():
                    number += 1
                    yield (
                        number,
                        record if number > 1 else unread | record,
                        file.size * number // table.metadata.num_rows,
                    )
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read {file.location} past row {number:,}: {error}. If it is cut off, fetch it again."
        ) from None


def _doc_elements(location: Location) -> Iterator[tuple[int, Mapping[str, Any], int]]:
    opened_at, url, body = 0, "", list[bytes]()
    for number, line, offset in numbered_lines(location):
        if not opened_at and line.strip():
            if not line.startswith(b"<doc "):
                raise UserError(f"{location}, line {number:,}, is outside any <doc>. Run WikiExtractor again.")
            opened_at, url, body = number, line.partition(b' url="')[2].decode(), []
        elif line.strip() == b"</doc>":
            yield opened_at, {"url": url, "text": b"\n".join(body[1:]).decode()}, offset
            opened_at = 0
        else:
            body.append(line)
    if opened_at:
        raise UserError(f"{location} ends inside the <doc> of line {opened_at:,}. If it is cut off, extract it again.")


def _documents(file: RawFile, records: Iterable[tuple[int, Mapping[str, Any], int]], unit: str) -> Iterator[Document]:
    """The first record decides which of the usual fields hold the text and the language."""
    text_field, language_field = None, None
    for number, record, offset in records:
        if not text_field:
            text_field = file.text_field or next((name for name in TEXT_FIELDS if name in record), TEXT_FIELDS[0])
            if not file.languages:
                usual = (name for name in LANGUAGE_FIELDS if _field(record, name) is not ...)
                language_field = file.language_field or next(usual, None)
        language, text = _document(file, record, text_field, language_field, f"{unit} {number:,}")
        yield language, text, offset


def _document(
    file: RawFile, record: Mapping[str, Any], text_field: str, language_field: str | None, place: str
) -> tuple[str, bytes]:
    text, language = _field(record, text_field), _field(record, language_field) if language_field else ""
    if isinstance(language, list) and language:  # HPLT lists candidates, the likeliest first.
        language = language[0]
    if not isinstance(text, str | None):
        raise UserError(
            f"{file.location}, {place}, has no text under {text_field!r}. Its fields are {', '.join(record)}. "
            "Name the right one: [{path: PATH, text_field: NAME}]."
        )
    if language_field and not (isinstance(language, str) and language.strip()):
        raise UserError(
            f"{file.location}, {place}, has no language under {language_field!r}. Its fields are {', '.join(record)}. "
            "Write [{path: PATH, language_field: NAME}] or [{path: PATH, language: CODE}]."
        )
    try:
        return str(language).strip(), (text or "").replace("\0", " ").removeprefix("\ufeff").encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{file.location}, {place}, holds half of a surrogate pair, which is no text. Mend or delete it."
        ) from None


def _field(record: Any, name: str) -> Any:
    """`...` if there is none. Dots lead into nested records."""
    for key in [name] if name in record else name.split("."):
        record = record.get(key, ...) if isinstance(record, dict) else ...
    return record


def _blocks(file: RawFile, documents: Iterable[Document]) -> Iterator[Block]:
    waiting: dict[str, list[bytes]] = defaultdict(list)
    seen, size, offset = set(), 0, 0

    def flush() -> Iterator[Block]:
        for language, texts in waiting.items():
            yield Block(b"\n".join(texts).split(b"\n"), offset, language, [text.count(b"\n") + 1 for text in texts])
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
