"""Find the files that a job's data settings mean, with the format and the language of each."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.files.layouts import (
    for_testing,
    for_training,
    is_beside_the_corpus,
    language_folders,
    recognise,
)
from xlm_platform.corpus.files.listing import Listed, list_files
from xlm_platform.languages.codes import is_surely_a_code
from xlm_platform.network.uris import is_uri
from xlm_platform.settings.base import Source
from xlm_platform.settings.data import Data
from xlm_platform.storage.location import Location

HOW_TO_NAME = "Name plain text files <language>.txt, or write [{path: FILE_OR_FOLDER, language: CODE}]."


@dataclass(frozen=True)
class RawFile:
    """A file to read, or the two files of an OPUS corpus."""

    files: tuple[Listed, ...]
    format: str
    languages: tuple[str, ...]  # One, or a pair's two in the order of the files or columns. None: ask the records.
    guess: str | None = None  # The language if they name none.
    text_field: str | None = None
    language_field: str | None = None

    @property
    def location(self) -> Location:
        return self.files[0].location

    @property
    def size(self) -> int:
        return self.files[0].size

    @property
    def stamp(self) -> list[object]:
        """All that the result of reading it depends on. What a language is called is not part of that."""
        asked = None if self.languages else self.language_field or ""
        swapped = list(self.languages) != sorted(self.languages)
        return [[file.stamp for file in self.files], self.format, self.text_field, asked, swapped]


def find_text(
    sources: Sequence[Source], data: Data, key: str, ignore: Collection[str] = ()
) -> tuple[list[RawFile], list[str]]:
    """The files to read, and the names of those passed over. `ignore` has files and folders that serve otherwise."""
    found: dict[str, RawFile] = {}
    passed_over = []
    for source in sorted(sources, key=lambda source: bool(source.language or source.language_field)):  # Those win.
        inside = [path for path in map(_bare, ignore) if not source.path.startswith(f"{path}/")]  # Not around it.
        listed = [file for file in list_files(source.path, key) if file.named or not _is_within(file.location, inside)]
        folders, files = language_folders(listed), []
        for file in listed:
            wanted = not is_beside_the_corpus(file) and (key != "data.text" or not for_testing(file))
            if wanted and (reading := recognise(file, source.language, folders)):
                code = source.language if source.language_field else reading.language
                languages, guess = (data.alias(code),) if code else (), reading.guess and data.alias(reading.guess)
                files.append(
                    RawFile((file,), reading.format, languages, guess, source.text_field, source.language_field)
                )
        if key != "data.text":
            files = _for_validation(
                files, shared=any(source.path == other.path for other in data.text if key == "data.valid")
            )
        if not files:
            raise UserError(f"{key} found no text in {Location.of(source.path)}. {HOW_TO_NAME}")
        found |= {file.location.name: file for file in files}
        passed_over += [file.location.name for file in listed]
    return list(found.values()), [name for name in passed_over if name not in found]


def named_codes(files: Sequence[RawFile]) -> set[str]:
    """All that their paths give or suggest."""
    return {code for file in files for code in (*file.languages, file.guess) if code}


def in_languages(files: Sequence[RawFile], languages: Collection[str] | None) -> list[RawFile]:
    """Without the files of other languages. A table is read to find out, unless its path is surely a code."""

    def wanted(file: RawFile) -> bool:
        guessed = [file.guess] if not file.language_field and is_surely_a_code(file.guess) else []
        return languages is None or all(code in languages for code in file.languages or guessed)

    return list(filter(wanted, files))


def _for_validation(files: list[RawFile], shared: bool) -> list[RawFile]:
    """A language's test part if it has one, and else its text that is not for training."""
    tested = {(file.languages, file.guess) for file in files if for_testing(file.files[0])}
    return [
        file
        for file in files
        if for_testing(file.files[0])
        or not (tested and (shared or for_training(file.files[0]) or (file.languages, file.guess) in tested))
    ]


def _bare(name: str) -> str:
    return name.partition("?")[0] if is_uri(name) else name


def _is_within(location: Location, names: Collection[str]) -> bool:
    name = _bare(location.name)
    while name and name not in names:
        name = name.rpartition("/")[0]
    return bool(name)
