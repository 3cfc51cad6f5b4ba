"""Language codes are opaque to training. But paths must be told from codes, and en, eng and eng_Latn are one."""

import re
from collections.abc import Collection, Iterable

_CODE = re.compile(r"(?P<code>[a-z]{2,3}([_-]([A-Z][a-z]{3}|[A-Z]{2}|rom|zaw))*)(wiki.*)?")
_COMMON_WORDS = {"all", "cc", "dev", "doc", "mix", "old", "out", "raw", "src", "tmp", "txt", "val", "web"}


def as_code(name: str) -> str | None:
    """The code, if the name is shaped like one."""
    match = _CODE.fullmatch(name)
    return match["code"] if match and name not in _COMMON_WORDS else None


def is_surely_a_code(name: str | None) -> bool:
    """Three bare letters could as well be bbc or ted."""
    return bool(name and as_code(name) and len(name) != 3)


def base_language(code: str) -> str:
    import langcodes

    try:
        return langcodes.standardize_tag(code.partition(" ")[0], macro=True).partition("-")[0]
    except ValueError:
        return code


def _meant_by(code: str, known: list[str]) -> list[str]:
    """That code, or else all for the same language."""
    return [code] if code in known else [other for other in known if base_language(other) == base_language(code)]


def matching(code: str, among: Iterable[str]) -> str | None:
    """The one that it means, if there is just one."""
    meant = _meant_by(code, list(among))
    return meant[0] if len(meant) == 1 else None


def chosen(wanted: Iterable[str], among: Iterable[str]) -> list[str]:
    """All that `wanted` means, in their own order."""
    known = list(among)
    meant = {one for code in wanted for one in _meant_by(code, known)}
    return [code for code in known if code in meant]


def embedded_as(code: str, embedded: Iterable[str]) -> str:
    """What to call it to a model with language embeddings."""
    return matching(code, embedded) or code


def absent(wanted: Iterable[str] | None, among: Collection[str]) -> list[str]:
    return [code for code in wanted or () if not _meant_by(code, list(among))]


def halves(name: str) -> list[tuple[str, str]]:
    """Each way to read it as a pair, since a code may hold a hyphen too."""
    return [(name[:at], name[at + 1 :]) for at, character in enumerate(name) if character == "-"]
