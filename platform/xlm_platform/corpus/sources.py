"""Find the files that `data.text` means, and the language of each."""

import difflib
import fnmatch
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.job import Source
from xlm_platform.storage import Location

_NAME = re.compile(r"(?P<code>.+)\.txt(\.(xz|gz|bz2|zst))?", re.IGNORECASE)
_NOT_TEXT = re.compile(
    r"[.~]|(readme|licen[cs]e|copying|notice|changelog|requirements|(md5|sha\d*|check)sum)s?(?![a-z])", re.IGNORECASE
)
_STRUCTURED = re.compile(r"\.(jsonl?|parquet|arrow|csv|tsv|xml|zip|tar|tgz)(\.(xz|gz|bz2|zst))?$", re.IGNORECASE)
_LAYOUT = (
    "Name each plain text file <language>.txt, .txt.xz, .txt.gz, .txt.bz2 or .txt.zst, "
    "or write data.text: [{path: FILE, language: CODE}]."
)


@dataclass(frozen=True)
class RawFile:
    location: Location
    language: str

    def stamp(self) -> tuple[str, int, int]:
        """What a file is recognised by once its content has been hashed."""
        info = self.location.info()
        return self.location.name, info.size, info.mtime_ns


def find_files(sources: Sequence[Source], languages: Sequence[str] | None) -> tuple[list[RawFile], list[str]]:
    """The files to read, in order of language and name, and the names of those that were passed over."""
    files: dict[tuple[str, str], RawFile] = {}
    passed_over = []
    for source in sources:
        found = []
        for location, named in _expand(source.path):
            match = _NAME.fullmatch(location.base_name)
            language = source.language or (match and match["code"])
            if language and not location.is_folder() and (named or not _NOT_TEXT.match(location.base_name)):
                if _STRUCTURED.search(location.base_name):
                    raise UserError(
                        f"{location} is not plain text by its name. Write its text out, a paragraph a line."
                    )
                found.append(RawFile(location, language))
            elif not location.base_name.startswith("."):
                passed_over.append(location.name)
        if not found:
            raise UserError(f"Found no text in {Location.of(source.path)}. {_LAYOUT}")
        files |= {(file.language, file.location.name): file for file in found}
    present = sorted({language for language, _ in files})
    for language in languages or ():
        if language not in present:
            nearest = ", ".join(difflib.get_close_matches(language, present, 5, 0))
            raise UserError(
                f"data.languages has {language}, and data.text has no file for it. The nearest codes there: {nearest}."
            )
    wanted = [files[key] for key in sorted(files) if languages is None or key[0] in languages]
    for file in wanted:
        if not file.location.exists():
            raise UserError(f"{file.location} is a link to nothing. Mend it or remove it.")
        if file.location.info().size == 0:
            raise empty_file(file)
    return wanted, passed_over


def empty_file(file: RawFile) -> UserError:
    return UserError(f"{file.location} holds no text. Remove it, or leave {file.language} out of data.languages.")


def _expand(path: str) -> Iterator[tuple[Location, bool]]:
    """Each match of a file, folder or glob, and whether it was named outright."""
    location = Location.of(path)
    if location.exists() and not location.is_folder():
        yield location, True
        return
    matches = [location] if location.exists() else []
    if not matches and (glob := re.fullmatch(r"([^*?\[]*)/([^/]*[*?\[].*)", path)):
        matches = list(_glob(Location.of(glob[1] or "/"), glob[2].strip("/").split("/")))
    if not matches:
        raise UserError(
            f"data.text points at {location}, which does not exist. Paths in a job file count from that file."
        )
    for match in matches:
        yield from ((child, False) for child in (match.children() if match.is_folder() else [match]))


def _glob(folder: Location, parts: list[str]) -> Iterator[Location]:
    if not parts:
        yield folder
    elif folder.is_folder():
        if (folder / parts[0]).exists():  # Also a name that only looks like a pattern, such as "data [old]".
            yield from _glob(folder / parts[0], parts[1:])
            return
        if parts[0] == "**":
            yield from _glob(folder, parts[1:])
        for child in folder.children():
            if not child.base_name.startswith(".") and fnmatch.fnmatchcase(child.base_name, parts[0]):
                yield from _glob(child, parts if parts[0] == "**" else parts[1:])
