"""Language codes are opaque to training. But paths must be told from codes, and en, eng and eng_Latn are one."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable

from xlm_models.errors import UserError
from xlm_platform.languages.tags import distance, is_in_common_use, parse_tag
from xlm_platform.output.quoting import escaped, quoted
from xlm_platform.settings.fields import valid_code

_CODE = re.compile(r"(?P<code>[a-z]{2,3}([_-]([A-Z][a-z]{3}|[A-Z]{2}|rom|zaw))*)(wiki.*)?")
_COMMON_WORDS = {"all", "cc", "dev", "doc", "mix", "old", "out", "raw", "src", "tmp", "txt", "val", "web"}
_LIKELIER_WORDS = {"bbc", "big", "ext", "max", "min", "new", "sub", "ted", "top", "zip"}  # Each is also a code.


def as_code(name: str) -> str | None:
    """Return the code in a name that is shaped like one, as sw or swwiki-latest."""
    match = _CODE.fullmatch(name)
    return match["code"] if match and name not in _COMMON_WORDS else None


def is_surely_a_code(name: str | None) -> bool:
    """Tell whether a name's shape makes it a code. Three bare letters could as well be bbc or ted."""
    return bool(name and as_code(name) and len(name) != 3)


def is_known_code(name: str) -> bool:
    """Tell whether a name is the code of a language in common use, and is not more likely to be a word."""
    return bool(as_code(name)) and name not in _LIKELIER_WORDS and is_in_common_use(name)


def is_major_code(name: str) -> bool:
    """Tell whether a name means a language that has a code of two letters, as hau and English do."""
    return (bool(as_code(name)) or name.lower() == "english") and len(base_language(name)) == 2


def names_a_language(name: str) -> bool:
    """Tell whether a name that stands alone can be taken for a language."""
    return is_surely_a_code(name) or is_known_code(name) or is_major_code(name)


def twins(codes: Iterable[str]) -> list[list[str]]:
    """Group the codes that differ only in letter case, composition and punctuation."""
    by_letters = defaultdict(list)
    for code in sorted(codes):
        by_letters[re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", code)).casefold()].append(code)
    return [group for group in by_letters.values() if len(group) > 1]


def check_code(code: str, place: str) -> str:
    """Return a code that a file gave, or refuse it with its place if it is unfit to be one."""
    try:
        return valid_code(code)
    except ValueError as error:
        raise UserError(f"{escaped(place)} gives the language {quoted(code)}, but {error}.") from None


def base_language(code: str) -> str:
    """Return the language alone, under one name: zh for cmn, zho_Hant and zh-CN."""
    return parse_tag(code).language


@functools.lru_cache(maxsize=16)
def _by_language(codes: tuple[str, ...]) -> dict[str, list[str]]:
    """Group codes by their language. Callers look up thousands of codes among the same thousands."""
    groups = defaultdict(list)
    for code in codes:
        groups[base_language(code)].append(code)
    return dict(groups)


def _meant_by(code: str, known: tuple[str, ...]) -> list[str]:
    """Return that very code if it is known, and else the closest ones of the same language and script."""
    if code in known:
        return [code]
    wanted = parse_tag(code)
    distances = {}
    for other in _by_language(known).get(wanted.language, ()):
        if (apart := distance(wanted, parse_tag(other))) is not None:
            distances[other] = apart
    least = min(distances.values(), default=None)
    return [other for other, apart in distances.items() if apart == least]


def matching(code: str, among: Iterable[str]) -> str | None:
    """Return the one code of `among` that `code` means, or None if there are none or several."""
    meant = _meant_by(code, tuple(among))
    return meant[0] if len(meant) == 1 else None


def chosen(wanted: Iterable[str], among: Iterable[str]) -> list[str]:
    """Return the codes of `among` that any of `wanted` means, in the order of `among`."""
    known = tuple(among)
    meant = {other for code in wanted for other in _meant_by(code, known)}
    return [code for code in known if code in meant]


def embedded_as(code: str, embedded: Iterable[str]) -> str:
    """Return what a model with these language embeddings calls the language."""
    return matching(code, embedded) or code


def absent(wanted: Iterable[str] | None, among: Collection[str]) -> list[str]:
    """Return the codes of `wanted` that mean none of `among`."""
    known = tuple(among)
    return [code for code in wanted or () if not _meant_by(code, known)]


def halves(name: str) -> list[tuple[str, str]]:
    """Return each way to read a name as a pair, since a code may hold a hyphen too."""
    return [(name[:at], name[at + 1 :]) for at, character in enumerate(name) if character == "-"]
