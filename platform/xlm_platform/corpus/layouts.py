"""What a file's path says: how to read it, its language, and whether it is training text at all."""

import re
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.formats import uncompressed
from xlm_platform.corpus.listing import Listed

# Published layouts whose path names the language, whatever a column says.
_LAYOUTS = {
    "OSCAR": r"/(?P<code>[^/]+)_meta(_part_\d+)?\.jsonl",
    "mC4": r"/c4-(?!train\.|validation\.)(?P<code>[^/.]+?)(-validation)?\.(tfrecord-)?\d+-of-\d+\.json",
    "CulturaX": r"/(?P<code>[^/]+)_part_\d+\.(parquet|jsonl|txt)",
    "FineWeb-2 and HPLT": r"/(?P<code>[a-z]{3}_[A-Z][a-z]{3})/((train|test)/)?(train-)?\d[^/]*\.(parquet|jsonl)",
}
_LAYOUT_PATTERNS = [re.compile(f"{pattern}$") for pattern in _LAYOUTS.values()]
_FORMATS = {"txt": "text", "jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "parquet": "parquet"}
_UNREAD = re.compile(r"\.(arrow|csv|tsv|xml|zip|tar|tgz|tmx|warc|wet)$", re.IGNORECASE)
_PAPERS = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|requirements|(md5|sha\d*|check)sum)s?(?![a-z])",
    re.IGNORECASE,
)
_NOT_CORPUS_FOLDER = re.compile(r"(.*_)?removed(_.*)?|logs|stats|completions|__MACOSX")
_SPLIT = r"(?:^|(?<=[-_.]))(?:{})(?:$|[-_.])"
_FOR_TESTING = re.compile(_SPLIT.format("test|valid|validation|dev"))
_ANY_SPLIT = re.compile(_SPLIT.format("train|test|valid|validation|dev"))

# Codes are opaque, but a folder or a table is only taken for a language if its name is shaped like one.
_CODE = re.compile(r"(?P<code>[a-z]{2,3}([_-]([A-Z][a-z]{3}|[A-Z]{2}|rom|zaw))*)(wiki.*)?")
_COMMON_WORDS = {"all", "cc", "dev", "doc", "mix", "old", "out", "raw", "src", "tmp", "txt", "val", "web"}


@dataclass(frozen=True)
class Reading:
    format: str
    language: str | None = None
    guess: str | None = None  # The language if the records name none.


def for_testing(file: Listed) -> bool:
    return not file.named and any(_FOR_TESTING.search(part) for part in (*file.folders, file.location.base_name))


def is_beside_the_corpus(file: Listed) -> bool:
    return not file.named and bool(
        _PAPERS.match(file.location.base_name) or any(map(_NOT_CORPUS_FOLDER.fullmatch, file.folders))
    )


def recognise(file: Listed, language: str | None) -> Reading | None:
    """None for a file that is no text by its name. `language` is the one that the source names."""
    path = uncompressed(file.location.path)
    name = path.rpartition("/")[2]
    stem, _, suffix = name.rpartition(".")
    published = next((match["code"] for layout in _LAYOUT_PATTERNS if (match := layout.search(path))), None)
    folder = next(filter(None, map(as_code, reversed(file.folders))), None)
    above = path.split("/")[-len(file.folders) - 2]  # The folder that the user wrote out.

    if re.fullmatch(r"wiki_\d+", name):
        return Reading("wiki", language or folder, as_code(above))
    if (format_ := _FORMATS.get(suffix.lower())) is None:
        if file.named and _UNREAD.search(name):
            raise UserError(f"{file.location} is not plain text, JSON lines or Parquet. Save it as one of those.")
        return Reading("text", language) if language and not _UNREAD.search(name) else None
    if suffix.lower() == "json" and not (published or file.matched or path != file.location.path):
        return None  # A description of the data, such as dataset_info.json.
    if language or published:
        return Reading(format_, language or published)
    stem = _ANY_SPLIT.sub("", stem).strip("-_.") or stem
    if format_ != "text":
        return Reading(format_, None, as_code(stem) or folder or as_code(above))
    if folder and as_code(stem) not in (None, folder):
        raise UserError(
            f"{file.location} could be {stem} by its name or {folder} by its folder. In data.text, point at that "
            "folder itself if the name is the language, or write {path: FOLDER, language: CODE}."
        )
    code = folder or (stem if as_code(stem) or file.matched or not file.folders else None)
    return Reading("text", code) if code else None


def as_code(name: str) -> str | None:
    match = _CODE.fullmatch(name)
    return match["code"] if match and name not in _COMMON_WORDS else None
