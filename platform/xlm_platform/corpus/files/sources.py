"""Find the files of text that a job's data settings mean, with the format and the language of each."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from xlm_models.errors import UserError
from xlm_platform.corpus.files.listing import Listed, list_files
from xlm_platform.corpus.files.meaning import Evidence, Meaning, is_beside_the_data, meanings
from xlm_platform.corpus.files.raw_file import PLAIN_FORMATS, RawFile
from xlm_platform.languages.codes import check_code, is_surely_a_code, names_a_language
from xlm_platform.network.uris import is_uri
from xlm_platform.output.quoting import shown
from xlm_platform.settings.base import Source
from xlm_platform.settings.data import Data
from xlm_platform.storage.lines import uncompressed
from xlm_platform.storage.location import Location
from xlm_platform.tables.formats import DELIMITED_SUFFIXES, open_table
from xlm_platform.tables.table import ABSENT, value_of

HOW_TO_NAME = "Name plain text files <language>.txt, or write {path: FILE_OR_FOLDER, language: CODE}."
TEXT_FIELDS = ("text", "content")
LANGUAGE_FIELDS = ("language", "lang", "language_code", "lang_code", "metadata.language")
_FORMATS = {
    "txt": "text",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "parquet": "parquet",
    "arrow": "table",
    "csv": "table",
    "tsv": "table",
}
_UNREAD_SUFFIXES = ("xml", "zip", "tar", "tgz", "tmx", "warc", "wet", "xls", "xlsx")


def find_text(
    sources: Sequence[Source], data: Data, key: str, ignore: Collection[str] = ()
) -> tuple[list[RawFile], list[str]]:
    """Return the files to read, and the names of those passed over.

    `key` is the setting that has the sources. `ignore` has files and folders that serve another purpose.
    """
    found: dict[str, RawFile] = {}
    seen = []
    # A source that names its language comes later, and so wins over one that holds the same file.
    for source in sorted(sources, key=lambda source: bool(source.language or source.language_field)):
        listed = _listed(source, key, ignore)
        files = _without_needless_guesses(_text_files(listed, source, data, key))
        if not files:
            raise UserError(f"{key} found no text in {shown(source.path)}. {HOW_TO_NAME}")
        found |= {file.location.name: file for file in files}
        seen += [file.location.name for file in listed]
    return list(found.values()), [name for name in seen if name not in found]


def named_codes(files: Sequence[RawFile]) -> set[str]:
    """Return all the languages that the files' paths give or suggest."""
    return {code for file in files for code in (*file.languages, file.guess) if code}


def in_languages(files: Sequence[RawFile], languages: Collection[str] | None) -> list[RawFile]:
    """Leave out the files of other languages. A table is read to find out, unless its path is surely a code."""
    if languages is None:
        return list(files)

    def is_wanted(file: RawFile) -> bool:
        if file.languages:
            return all(code in languages for code in file.languages)
        return file.guess in languages or bool(file.language_field) or not is_surely_a_code(file.guess)

    return list(filter(is_wanted, files))


def _listed(source: Source, key: str, ignore: Collection[str]) -> list[Listed]:
    not_around_it = [path for path in map(_without_options, ignore) if not source.path.startswith(f"{path}/")]
    return [file for file in list_files(source.path, key) if file.named or not _is_within(file.location, not_around_it)]


def _text_files(listed: Sequence[Listed], source: Source, data: Data, key: str) -> list[RawFile]:
    candidates = [file for file in listed if not is_beside_the_data(file)]
    recognised = []
    for file, meaning in zip(candidates, meanings(candidates), strict=True):
        is_barred = key == "data.text" and _is_test_part(file, meaning)
        if not is_barred and (raw := _recognise(file, meaning, source, data)):
            recognised.append((raw, meaning))
    if key == "data.text":
        return [raw for raw, _ in recognised]
    is_also_training_text = key == "data.valid" and any(source.path == other.path for other in data.text)
    return _for_validation(recognised, is_also_training_text)


def _is_test_part(file: Listed, meaning: Meaning) -> bool:
    return meaning.is_for_testing and not file.named


def _recognise(file: Listed, meaning: Meaning, source: Source, data: Data) -> RawFile | None:
    """Return None for a file that is no text, or is plain text of no known language."""
    format_ = _format(file, meaning, source)
    if format_ is None:
        return None
    certain = source.language or _certain_language(file, meaning, format_)
    if format_ in PLAIN_FORMATS and not certain:
        return None
    if source.language_field and format_ not in PLAIN_FORMATS:
        certain = source.language
    guess = None if certain else _guess(file, meaning, format_)
    from_path = None if source.language else certain or guess
    if from_path:
        check_code(from_path, f"The name of {file.location}")
    return RawFile(
        (file,),
        format_,
        (data.alias(certain),) if certain else (),
        guess and data.alias(guess),
        source.text_field,
        source.language_field,
        has_odd_name=bool(from_path and from_path not in data.aliases and not names_a_language(from_path)),
    )


def _format(file: Listed, meaning: Meaning, source: Source) -> str | None:
    name = uncompressed(file.location.base_name)
    suffix = meaning.name.suffix.lower()
    if meaning.layout and not (meaning.layout.is_text or file.matched):
        return None
    if meaning.layout and meaning.layout.format:
        return meaning.layout.format
    if re.fullmatch(r"wiki_\d+", name):
        return "wiki"
    if suffix not in _FORMATS:
        return "text" if _is_plain_text(file, meaning, source) else None
    return _FORMATS[suffix] if _holds_text(file, meaning, source) else None


def _is_plain_text(file: Listed, meaning: Meaning, source: Source) -> bool:
    """Tell whether a file with none of the usual suffixes is to be read as plain text."""
    suffix = meaning.name.suffix
    if suffix.lower() in _UNREAD_SUFFIXES:
        if file.named:
            raise UserError(f"{file.location} is not plain text or a table. Save it as text, JSON lines or Parquet.")
        return False
    if not source.language:
        ends_in_its_split = not suffix and meaning.name.split  # As FLORES-200's swh_Latn.devtest.
        return bool(ends_in_its_split and meaning.evidence >= Evidence.AMONG_CODES)
    return file.matched or suffix.isdigit() or suffix in ("", "text", "raw", source.language)


def _holds_text(file: Listed, meaning: Meaning, source: Source) -> bool:
    """Tell a table of text from a description of the data, such as dataset_info.json or stats.csv."""
    suffix = meaning.name.suffix.lower()
    if suffix == "json":
        is_compressed = uncompressed(file.location.path) != file.location.path
        return bool(meaning.layout) or file.matched or is_compressed
    if suffix not in DELIMITED_SUFFIXES or file.named:
        return True
    fields = [source.text_field] if source.text_field else TEXT_FIELDS
    try:
        return bool(open_table(file.location, {name.lower() for name in fields}.__contains__).column(*fields))
    except UserError:
        return False


def _certain_language(file: Listed, meaning: Meaning, format_: str) -> str | None:
    """Return the language that holds whatever the records say. Plain text has no records to ask."""
    if meaning.evidence == Evidence.PUBLISHED:
        return meaning.language
    if format_ == "wiki":
        return meaning.language if meaning.evidence == Evidence.SURE and len(meaning.languages) == 1 else None
    if format_ not in PLAIN_FORMATS:
        return None
    if meaning.evidence == Evidence.ODD and file.folders:
        return meaning.above or meaning.language
    if len(meaning.languages) > 1:
        raise UserError(
            f"The path of {file.location} could mean {' or '.join(sorted(meaning.languages))}. Point at its own "
            "folder if the file's name is the language, or write {path: FOLDER, language: CODE}."
        )
    name_is_the_language = file.matched or not file.folders
    return meaning.language or (_whole_stem(file, meaning) if name_is_the_language else None)


def _whole_stem(file: Listed, meaning: Meaning) -> str:
    return meaning.name.stem or meaning.above or uncompressed(file.location.base_name).partition(".")[0]


def _guess(file: Listed, meaning: Meaning, format_: str) -> str | None:
    """Return the language of a table whose records turn out to name none."""
    if meaning.evidence not in (Evidence.NONE, Evidence.ODD):
        return meaning.language if len(meaning.languages) == 1 else None
    if meaning.above or format_ == "wiki":  # WikiExtractor's AA and AB are no languages.
        return meaning.above
    is_named_by_its_stem = meaning.name.stem and meaning.has_siblings and not file.folders
    return meaning.language or (meaning.name.stem if is_named_by_its_stem else None)


def _without_needless_guesses(files: Sequence[RawFile]) -> list[RawFile]:
    """Forget an odd name where the records have a language column. One file is opened for each such name."""
    first_files = {file.guess: file for file in reversed(files) if file.guess and file.has_odd_name}
    needless = {guess for guess, file in first_files.items() if file.format != "wiki" and _names_languages(file)}
    return [replace(file, guess=None, has_odd_name=False) if file.guess in needless else file for file in files]


def _names_languages(file: RawFile) -> bool:
    if file.language_field:
        return True
    with suppress(UserError):  # Reading the file will name the fault.
        table = open_table(file.location, {*TEXT_FIELDS, *LANGUAGE_FIELDS}.__contains__)
        for _, record, _ in table.rows(table.columns):
            return bool(table.column(*LANGUAGE_FIELDS)) or value_of(record, LANGUAGE_FIELDS[-1]) is not ABSENT
    return False


def _for_validation(files: Sequence[tuple[RawFile, Meaning]], is_also_training_text: bool) -> list[RawFile]:
    """Choose each language's test part if it has one, and else its text that is not for training."""
    tested = {(raw.languages, raw.guess) for raw, meaning in files if _is_test_part(raw.files[0], meaning)}

    def is_chosen(raw: RawFile, meaning: Meaning) -> bool:
        if not tested or _is_test_part(raw.files[0], meaning):
            return True
        return not (is_also_training_text or meaning.split == "train" or (raw.languages, raw.guess) in tested)

    return [raw for raw, meaning in files if is_chosen(raw, meaning)]


def _without_options(name: str) -> str:
    return name.partition("?")[0] if is_uri(name) else name


def _is_within(location: Location, names: Collection[str]) -> bool:
    name = _without_options(location.name)
    while name and name not in names:
        name = name.rpartition("/")[0]
    return bool(name)
