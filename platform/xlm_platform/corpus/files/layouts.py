"""What a file's path says: how to read it, its language, and whether it is training text at all."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.files.listing import Listed
from xlm_platform.languages.codes import as_code, check_code, is_surely_a_code
from xlm_platform.storage.lines import uncompressed

_CODE = r"(?P<code>(?!(all|mix|out|raw|web)_)[a-z]{2,3}(-\w+)?(_[A-Z][a-z]{3})?)"
# Published layouts whose path names the language, whatever a column says.
_LAYOUTS = {
    "OSCAR": rf"/{_CODE}_meta(_part_\d+)?\.jsonl",
    "mC4": r"/c4-(?!train\.|validation\.)(?P<code>[^/.]+?)(-validation)?\.(tfrecord-)?\d+-of-\d+\.json",
    "CulturaX": rf"/{_CODE}_part_\d+\.(parquet|jsonl|txt)",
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
_SPLIT = r"(?:^|(?<=[-_.]))(?:{})(?!_[A-Z][a-z]{{3}})(?:$|[-_.])"  # dev_Latn is a language.
_TESTING = "test|val|valid|validation|dev|devtest|eval"
_FOR_TESTING, _FOR_TRAINING = re.compile(_SPLIT.format(_TESTING)), re.compile(_SPLIT.format("train"))
_ANY_SPLIT = re.compile(_SPLIT.format(f"train|{_TESTING}"))
_SHARD_NUMBER = re.compile(r"[-_.](part[-_]?)?\d+$")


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


def for_training(file: Listed) -> bool:
    return any(_FOR_TRAINING.search(part) for part in (*file.folders, file.location.base_name))


def without_split(name: str) -> str:
    return _ANY_SPLIT.sub("", name).strip("-_.") or name


def language_folders(files: Iterable[Listed]) -> set[str]:
    """A lone folder of three letters is more likely `new` than Newari."""
    shaped = {folder for file in files for folder in file.folders if as_code(folder)}
    return shaped if len(shaped) > 1 else set(filter(is_surely_a_code, shaped))


def recognise(file: Listed, language: str | None, folders: Collection[str]) -> Reading | None:
    """None for a file that is no text by its name. `language` is the source's, and `folders` those that name one."""
    path = uncompressed(file.location.path)
    name = path.rpartition("/")[2]
    stem, dot, suffix = name.rpartition(".")
    published = next((match["code"] for one in _LAYOUT_PATTERNS if (match := one.search(path))), None)
    parts = [folder for folder in file.folders if folder in folders]
    above = as_code(path.split("/")[-len(file.folders) - 2])  # The folder that the user wrote out.

    if re.fullmatch(r"wiki_\d+", name):
        sure = _candidates(list(filter(is_surely_a_code, parts)))
        return Reading("wiki", language or (sure[0] if len(sure) == 1 else None), next(iter(_candidates(parts)), above))
    if (format_ := _FORMATS.get(suffix.lower())) is None:
        if file.named and _UNREAD.search(name):
            raise UserError(f"{file.location} is not plain text, JSON lines or Parquet. Save it as one of those.")
        plain = not dot or suffix.isdigit() or suffix in ("text", "raw", language)
        return Reading("text", language) if language and (plain or file.matched) and not _UNREAD.search(name) else None
    if suffix.lower() == "json" and not (published or file.matched or path != file.location.path):
        return None  # A description of the data, such as dataset_info.json.
    if code := language or published:
        return Reading(format_, check_code(code, f"The name of {file.location}"))
    stem = without_split(stem)
    codes = _candidates([*parts, without_split(_SHARD_NUMBER.sub("", stem))])
    if format_ != "text":
        return Reading(format_, None, None if codes[1:] else next(iter(codes), above))
    if codes[1:]:
        raise UserError(
            f"The path of {file.location} could mean {' or '.join(codes)}. In data.text, point at its own folder if "
            "the file's name is the language, or write {path: FOLDER, language: CODE}."
        )
    code = next(iter(codes), stem if file.matched or not file.folders else None)
    return Reading("text", check_code(code, f"The name of {file.location}")) if code else None


def _candidates(names: Sequence[str]) -> list[str]:
    """The languages that these parts of a path could mean."""
    sure = list(filter(is_surely_a_code, names))
    return sorted(set(filter(None, map(as_code, sure or names))))
