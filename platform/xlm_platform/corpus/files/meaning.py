"""The one way from paths to languages and splits, for corpora, bitext and tasks.

Each part of a path may suggest a language, and the suggestion with the best evidence wins. Evidence comes from the
part's shape and from its siblings: paths that differ in only one part are different languages.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from xlm_platform.corpus.files.listing import Listed
from xlm_platform.corpus.files.names import Name, file_name, folder_name
from xlm_platform.corpus.files.published import Layout, published_layout
from xlm_platform.languages.codes import (
    as_code,
    halves,
    is_known_code,
    is_major_code,
    is_surely_a_code,
    names_a_language,
)
from xlm_platform.storage.lines import uncompressed

_PAPERS = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|requirements|(md5|sha\d*|check)sum)s?(?![a-z])"
    r"|cache-\w+\.arrow",
    re.IGNORECASE,
)
_NOT_DATA_FOLDER = re.compile(r"(.*_)?removed(_.*)?|logs|stats|completions|__MACOSX")
_NEARLY_A_CODE = re.compile(r"[a-z]{2,3}(-[a-z]+)*")  # As rm-sursilv, zh-min-nan and mix.
_BETWEEN_WORDS = re.compile(r"(?<=[-_. ])(?![A-Z][a-z]{3}[-_. ]|[A-Z]{2}[-_. ])")  # zho_Hans and pt-BR stay whole.


class Evidence(IntEnum):
    NONE = 0
    LONE = 1  # Three letters with no sibling, which may as well be bbc.
    ODD = 2  # No code, but all that tells the file from its siblings: javanese.
    AMONG_CODES = 3  # Three letters or so, beside other codes: pcm.
    MAJOR = 4  # Three letters that have a code of two as well: hau.
    SURE = 5  # Two letters, or a code with a script or a region.
    PUBLISHED = 6


@dataclass(frozen=True)
class Meaning:
    """What a file's path says."""

    name: Name
    split: str | None  # train, dev, test or eval.
    is_for_testing: bool  # Some part of the path names another split than train.
    evidence: Evidence
    languages: tuple[str, ...]  # More than one if parts disagree. The one nearest to the file comes first.
    above: str | None  # The code of the folder that the user wrote out, if it has one.
    subset: str  # What sets it apart from the language's other test sets, such as a treebank's name.
    layout: Layout | None
    has_siblings: bool  # Its folder has files of the same suffix under other names.

    @property
    def language(self) -> str | None:
        return self.languages[0] if self.languages else None


Suggestion = tuple[Evidence, str]
_NOTHING = (Evidence.NONE, "")


def is_beside_the_data(file: Listed) -> bool:
    """Tell whether a file is a README, a licence, a log or the like."""
    if file.named:
        return False
    return bool(_PAPERS.match(file.location.base_name) or any(map(_NOT_DATA_FOLDER.fullmatch, file.folders)))


def meanings(files: Sequence[Listed]) -> list[Meaning]:
    """Read the paths of one source's files together, since siblings explain each other."""
    names = [file_name(file.location.base_name) for file in files]
    of_folders = _folder_suggestions(files, names)
    of_names = _name_suggestions(files, names)
    stems = defaultdict(set)
    for file, name in zip(files, names, strict=True):
        stems[file.folders, name.suffix].add(name.stem)
    return [
        _meaning(file, name, from_name, of_folders, has_siblings=len(stems[file.folders, name.suffix]) > 1)
        for file, name, from_name in zip(files, names, of_names, strict=True)
    ]


def pairs_in_path(file: Listed, known: Collection[str]) -> list[tuple[str, str]]:
    """Return each way to read a pair of languages from the file's name, or else from the nearest folder that has one.

    `known` codes count whatever their shape.
    """
    name = file_name(file.location.base_name)
    texts = [name.stem.rpartition(".")[2], name.suffix]
    texts += [folder_name(folder).stem.rpartition(".")[2] for folder in (*file.folders[::-1], file.above)]
    for text in texts:
        pairs = halves(text)
        fitting = [pair for pair in pairs if name.suffix in pair]
        fitting = fitting or [pair for pair in pairs if all(code in known or as_code(code) for code in pair)]
        if fitting:
            return fitting
    return []


def _meaning(
    file: Listed, name: Name, from_name: Suggestion, of_folders: dict[tuple[str, ...], Suggestion], has_siblings: bool
) -> Meaning:
    splits = _splits_in_path(file)
    from_folders = [of_folders[file.folders[:depth]] for depth in range(len(file.folders), 0, -1)]
    evidence, languages = _best(from_name, from_folders)
    layout, groups = published_layout(uncompressed(file.location.path)) or (None, {})
    if layout:
        evidence = Evidence.PUBLISHED
        languages = (groups["code"],)
    above = (as_code(file.above) or file.above) if names_a_language(file.above) else None
    split = splits[0] if splits else None
    is_for_testing = any(split != "train" for split in splits)
    subset = groups.get("part") or name.subset
    return Meaning(name, split, is_for_testing, evidence, languages, above, subset, layout, has_siblings)


def _splits_in_path(file: Listed) -> list[str]:
    """List the splits that a path names, the one nearest to the file first."""
    parts = [file_name(file.location.base_name), *map(folder_name, reversed(file.folders))]
    return [part.split for part in parts if part.split]


def _best(from_name: Suggestion, from_folders: Sequence[Suggestion]) -> tuple[Evidence, tuple[str, ...]]:
    suggestions = [from_name, *from_folders]
    evidence = max(strength for strength, _ in suggestions)
    if evidence == Evidence.NONE:
        return evidence, ()
    is_close = from_name[0] == evidence == Evidence.MAJOR  # pcm/sun.txt is not surely Sundanese.
    least = Evidence.AMONG_CODES if is_close else evidence
    if evidence == Evidence.ODD:  # A folder says more than what its files are called.
        suggestions.reverse()
    return evidence, tuple(dict.fromkeys(code for strength, code in suggestions if strength >= least))


def _by_shape(text: str) -> Suggestion:
    code = as_code(text)
    if not code:
        return _NOTHING
    if is_surely_a_code(text):
        return Evidence.SURE, code
    return (Evidence.MAJOR if is_major_code(code) else Evidence.LONE), code


def _folder_suggestions(files: Sequence[Listed], names: Sequence[Name]) -> dict[tuple[str, ...], Suggestion]:
    """Return what each folder suggests, by its path below the source."""
    contents: dict[tuple[str, ...], dict[str, set[tuple[str, ...]]]] = defaultdict(lambda: defaultdict(set))
    for file, name in zip(files, names, strict=True):
        stems = [*(folder_name(folder).stem for folder in file.folders), name.stem]
        for depth, folder in enumerate(file.folders):
            contents[file.folders[:depth]][folder].add(tuple(filter(None, stems[depth + 1 :])))
    suggestions = {}
    for parent, siblings in contents.items():
        stems_holding: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for folder, below in siblings.items():
            for path in below:
                stems_holding[path].add(folder_name(folder).stem)
        alike = {stem for stems in stems_holding.values() if len(stems - {""}) > 1 for stem in stems}
        codes = {folder for folder in siblings if as_code(folder)}
        for folder in siblings:
            is_beside_a_code = len(codes) > (folder in codes)
            suggestions[(*parent, folder)] = _of_folder(folder, is_beside_a_code, folder_name(folder).stem in alike)
    return suggestions


def _of_folder(folder: str, is_beside_a_code: bool, has_a_like_sibling: bool) -> Suggestion:
    name = folder_name(folder)
    text = name.stem if name.split else folder
    by_shape = _by_shape(text)
    if not name.stem or by_shape[0] > Evidence.LONE:
        return by_shape
    if is_beside_a_code and _NEARLY_A_CODE.fullmatch(text):
        return Evidence.AMONG_CODES, text
    if has_a_like_sibling:
        return Evidence.ODD, text
    return by_shape if is_known_code(text) else _NOTHING


def _name_suggestions(files: Sequence[Listed], names: Sequence[Name]) -> list[Suggestion]:
    """Return what each file's own name suggests."""
    places = [tuple(folder for folder in file.folders if folder_name(folder).stem) for file in files]
    siblings: dict[tuple[str, ...], list[Name]] = defaultdict(list)
    for file, place, name in zip(files, places, names, strict=True):
        siblings[place] += [replace(name, split=split) for split in _splits_in_path(file)[:1]]
    differences = {place: _telling_parts(together) for place, together in siblings.items()}
    bare_splits = {(place, name.split) for place, name in zip(places, names, strict=True) if not name.stem}
    return [
        _of_name(name, differences[place].get(name.stem), (place, name.split) in bare_splits)
        for place, name in zip(places, names, strict=True)
    ]


def _of_name(name: Name, difference: str | None, has_a_bare_sibling: bool) -> Suggestion:
    last_pieces = [piece.rpartition(".")[2] for piece in name.pieces[::-1]]
    evidence, code = max(map(_by_shape, last_pieces), key=lambda suggestion: suggestion[0], default=_NOTHING)
    if evidence > Evidence.LONE:
        return evidence, code
    if difference:
        return (Evidence.AMONG_CODES if difference == code else Evidence.ODD), difference
    # In dev_ids beside dev, and in ner_train, three letters are no language.
    is_doubtful = name.split and (has_a_bare_sibling or last_pieces[:1] != [code] or len(name.pieces) == 1)
    return (evidence, code) if is_known_code(code) or not is_doubtful else _NOTHING


def _telling_parts(siblings: Sequence[Name]) -> dict[str, str]:
    """Return the part of each stem that tells it from the others of its split, as `hausa` in `news_hausa_train`."""
    by_split: dict[str | None, set[str]] = defaultdict(set)
    for name in siblings:
        by_split[name.split].add(name.stem)
    telling: dict[str, str] = {}
    for stems in by_split.values():
        telling |= _differences(stems)
    across_splits = _differences(set().union(*by_split.values()))
    if telling or any(is_major_code(part) for part in across_splits.values()):
        return telling | across_splits
    return telling


def _differences(stems: Collection[str]) -> dict[str, str]:
    """Strip the words that all stems begin or end with. If that leaves nothing of one, the others are its variants."""
    if len(stems) < 2:
        return {}
    words = {stem: _BETWEEN_WORDS.split(f"{stem}.")[:-1] for stem in stems}
    for end in (0, -1):
        while all(words.values()) and len({left[end].rstrip("-_. ") for left in words.values()}) == 1:
            for left in words.values():
                del left[end]
    parts = {stem: "".join(left).strip("-_. ") for stem, left in words.items()}
    return parts if all(parts.values()) else {}
