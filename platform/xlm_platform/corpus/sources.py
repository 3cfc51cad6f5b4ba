"""Find the files that a job's data settings mean, with the format and the language of each."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.layouts import for_testing, is_beside_the_corpus, recognise
from xlm_platform.corpus.listing import Listed, list_files
from xlm_platform.job import Data, Source
from xlm_platform.storage import Location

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
    found: dict[tuple[str, ...], RawFile] = {}
    passed_over = []
    for source in sources:
        listed = [file for file in list_files(source.path, key) if file.named or not _is_within(file.location, ignore)]
        # Validation takes a corpus's test part if it has one, and training never does.
        testing = key == "data.valid" and any(map(for_testing, listed))
        files = []
        for file in listed:
            wanted = for_testing(file) == testing and not is_beside_the_corpus(file)
            if wanted and (reading := recognise(file, source.language)):
                code = source.language if source.language_field else reading.language
                languages = (data.alias(code),) if code else ()
                guess = reading.guess and data.alias(reading.guess)
                files.append(
                    RawFile((file,), reading.format, languages, guess, source.text_field, source.language_field)
                )
            else:
                passed_over.append(file.location.name)
        if not files:
            raise UserError(f"{key} found no text in {Location.of(source.path)}. {HOW_TO_NAME}")
        found |= {(file.location.name, *file.languages): file for file in files}
    read = {file.location.name for file in found.values()}
    return list(found.values()), [name for name in passed_over if name not in read]


def in_languages(files: Sequence[RawFile], languages: Collection[str] | None) -> list[RawFile]:
    """Without the files of other languages. Tables count as such only where a wanted language is laid out alike."""
    if languages is None:
        return list(files)
    by_path = {file.format for file in files if not file.languages and file.guess in languages}
    return [
        file
        for file in files
        if set(file.languages) <= set(languages)
        and (file.languages or file.language_field or file.format not in by_path or file.guess in (None, *languages))
    ]


def _is_within(location: Location, names: Collection[str]) -> bool:
    name = location.name
    while name and name not in names:
        name = name.rpartition("/")[0]
    return bool(name)
