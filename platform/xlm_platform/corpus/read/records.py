"""Read a corpus that is a table, with a document in each record."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from xlm_models.errors import UserError
from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.corpus.files.sources import HOW_TO_NAME, LANGUAGE_FIELDS, TEXT_FIELDS
from xlm_platform.languages.codes import check_code
from xlm_platform.output.quoting import quoted, shown
from xlm_platform.storage.lines import BLOCK_BYTES, MAX_DOCUMENT_BYTES, MAX_LINE_BYTES, TextBlock
from xlm_platform.tables.formats import open_table
from xlm_platform.tables.table import ABSENT, Record, Table, value_of

MAX_LANGUAGES = 10_000
_DOCUMENT_COST = 64  # Short documents take memory too.

Document = tuple[str, bytes, int]  # Its language or "", its text, and how far the reading has come.


def read_table(file: RawFile) -> Iterator[TextBlock]:
    table = _open(file)
    yield from document_blocks(file, _documents(file, table))
    if remarks := +table.remarks:
        yield TextBlock([], file.size, lengths=[], remarks=remarks)


def read_escaped_table(file: RawFile) -> Iterator[TextBlock]:
    """Read a table whose line ends are written as a backslash and an n, as MADLAD-400's are."""
    documents = _documents(file, _open(file))
    return document_blocks(file, ((code, text.replace(b"\\n", b"\n"), offset) for code, text, offset in documents))


def text_of(record: Record, field: str, table: Table, number: int) -> str:
    """Return a record's text, or refuse the record with a list of the fields that it has."""
    text = value_of(record, field)
    if not isinstance(text, str | None):
        raise UserError(
            f"{table.place(number)} has no text under {quoted(field)}. Its fields are {_fields(record, table)}. "
            "Name the right one: {path: PATH, text_field: NAME}."
        )
    return text or ""


def encoded(text: str, table: Table, number: int) -> bytes:
    """Return a record's text as UTF-8, without NUL and a byte order mark."""
    try:
        return text.replace("\0", " ").removeprefix("\ufeff").encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{table.place(number)} holds half of a surrogate pair, which is no text. Mend or delete it."
        ) from None


def document_blocks(file: RawFile, documents: Iterable[Document]) -> Iterator[TextBlock]:
    """Group documents by their language, a few megabytes at a time."""
    waiting: dict[str, list[bytes]] = defaultdict(list)
    languages = set()
    size = 0
    offset = 0
    for language, text, offset in documents:
        if not (language or file.languages or file.guess):
            raise UserError(f"Neither the path nor the records of {file.location} name a language. {HOW_TO_NAME}")
        languages.add(language)
        if len(languages) > MAX_LANGUAGES:
            raise UserError(
                f"{file.location} names over {MAX_LANGUAGES:,} languages. Is its language_field the right one?"
            )
        waiting[language].append(text)
        size += len(text) + _DOCUMENT_COST
        if size >= BLOCK_BYTES:
            yield from _blocks(waiting, offset)
            waiting.clear()
            size = 0
    yield from _blocks(waiting, offset)


def _blocks(by_language: Mapping[str, list[bytes]], offset: int) -> Iterator[TextBlock]:
    for language, texts in by_language.items():
        lengths = [text.count(b"\n") + 1 for text in texts]
        yield TextBlock(b"\n".join(texts).split(b"\n"), offset, language, lengths)


def _open(file: RawFile) -> Table:
    names = {name.lower() for name in _possible_fields(file)}
    return open_table(file.location, names.__contains__)


def _possible_fields(file: RawFile) -> list[str]:
    return [name for name in (file.text_field, file.language_field, *TEXT_FIELDS, *LANGUAGE_FIELDS) if name]


def _documents(file: RawFile, table: Table) -> Iterator[Document]:
    """Yield each record's document. The first record decides which of the usual fields holds the language."""
    asked = [file.text_field] if file.text_field else TEXT_FIELDS
    text_field = table.column(*asked) or asked[0]
    wanted = {table.column(name, name.partition(".")[0]) or name for name in _possible_fields(file)}
    max_bytes = MAX_DOCUMENT_BYTES if table.unit == "row" else MAX_LINE_BYTES
    language_field = None
    checked_codes = set()
    for index, (number, record, offset) in enumerate(table.rows(wanted)):
        if index == 0 and not file.languages:
            language_field = _language_field(file, table, record)
        text = encoded(text_of(record, text_field, table, number), table, number)
        if len(text) > max_bytes:
            raise UserError(f"{table.place(number)} is over {max_bytes >> 20} MiB. Split it.")
        language = _language_of(record, language_field, table, number) if language_field else ""
        if language not in checked_codes:
            checked_codes.add(check_code(language, table.place(number)))
        yield language, text, offset


def _language_field(file: RawFile, table: Table, first: Record) -> str | None:
    if file.language_field:
        return table.column(file.language_field) or file.language_field
    usual = (table.column(name) or name for name in LANGUAGE_FIELDS)
    return next((name for name in usual if value_of(first, name) is not ABSENT), None)


def _language_of(record: Record, field: str, table: Table, number: int) -> str:
    language = value_of(record, field)
    if isinstance(language, list) and language:  # HPLT lists candidates, the likeliest first.
        language = language[0]
    if not (isinstance(language, str) and language.strip()):
        raise UserError(
            f"{table.place(number)} has no language under {quoted(field)}. Its fields are {_fields(record, table)}. "
            "Write {path: PATH, language_field: NAME} or {path: PATH, language: CODE}."
        )
    return language.strip()


def _fields(record: Record, table: Table) -> str:
    """List a record's fields. Of a row of Parquet or Arrow only some have been read."""
    return table.listed_columns if table.unit == "row" else shown(", ".join(record))
