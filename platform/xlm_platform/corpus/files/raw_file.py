"""A file of text or bitext, with all that is needed to read it."""

from dataclasses import dataclass

from xlm_platform.corpus.files.listing import Listed
from xlm_platform.storage.location import Location

PLAIN_FORMATS = ("text", "numbered", "verses")  # They have no records, and blank lines end their documents.
# Raise a format's number when its reader comes to give other text, so that what was cached is not used again.
_READER_VERSIONS = {"wiki": 2, "tsv": 2}


@dataclass(frozen=True)
class RawFile:
    """A file to read, or the two files of an OPUS corpus."""

    files: tuple[Listed, ...]
    format: str  # A key of READERS. It is part of stored stamps.
    languages: tuple[str, ...]  # One, or a pair's two in the order of the files or columns. Empty: ask the records.
    guess: str | None = None  # The language if they name none.
    text_field: str | None = None
    language_field: str | None = None
    columns: tuple[str, ...] = ()  # Those of a pair's two languages, in a table.
    min_score: float | None = None
    has_odd_name: bool = False  # Its language was taken from a name that is no code.

    @property
    def location(self) -> Location:
        return self.files[0].location

    @property
    def size(self) -> int:
        return self.files[0].size

    @property
    def source_stamp(self) -> list[object]:
        """What a run knows the file by: its state, and what the job asks of it. A language's name is no part of it."""
        asked = None if self.languages else self.language_field or ""
        swapped = list(self.languages) != sorted(self.languages)
        stamp: list[object] = [[file.stamp for file in self.files], self.format, self.text_field, asked, swapped]
        if self.min_score is not None or self.columns not in ((), ("1", "2"), ("2", "3")):
            stamp.append([self.columns, self.min_score])
        return stamp

    @property
    def stamp(self) -> list[object]:
        """All that the result of reading it depends on."""
        version = _READER_VERSIONS.get(self.format)
        return [*self.source_stamp, version, self.columns] if version else self.source_stamp
