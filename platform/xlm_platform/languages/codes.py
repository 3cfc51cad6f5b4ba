"""Language codes are opaque to training. But paths must be told from codes, and en, eng and eng_Latn are one."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from xlm_models.errors import UserError
from xlm_platform.languages.tags import distance, parse_tag
from xlm_platform.output.quoting import escaped, quoted
from xlm_platform.settings.fields import valid_code

_CODE = re.compile(r"(?P<code>[a-z]{2,3}([_-]([A-Z][a-z]{3}|[A-Z]{2}|rom|zaw))*)(wiki.*)?")
_COMMON_WORDS = {"all", "cc", "dev", "doc", "mix", "old", "out", "raw", "src", "tmp", "txt", "val", "web"}


def as_code(name: str) -> str | None:
    """The code, if the name is shaped like one."""
    match = _CODE.fullmatch(name)
    return match["code"] if match and name not in _COMMON_WORDS else None


def is_surely_a_code(name: str | None) -> bool:
    """Three bare letters could as well be bbc or ted."""
    return bool(name and as_code(name) and len(name) != 3)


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
    """What to call it to a model with language embeddings."""
    return matching(code, embedded) or code


def absent(wanted: Iterable[str] | None, among: Collection[str]) -> list[str]:
    """Return the codes of `wanted` that mean none of `among`."""
    known = tuple(among)
    return [code for code in wanted or () if not _meant_by(code, known)]


def halves(name: str) -> list[tuple[str, str]]:
    """Each way to read it as a pair, since a code may hold a hyphen too."""
    return [(name[:at], name[at + 1 :]) for at, character in enumerate(name) if character == "-"]
