"""Task files name languages in their own ways: en, eng and eng_Latn are one."""

from collections.abc import Iterable

import langcodes


def base_language(code: str) -> str:
    try:
        return langcodes.standardize_tag(code.partition(" ")[0], macro=True).partition("-")[0]
    except ValueError:
        return code


def matching(code: str, among: Iterable[str]) -> str | None:
    """That code, or else the only one for the same language."""
    known = list(among)
    alike = [other for other in known if base_language(other) == base_language(code)]
    return code if code in known else alike[0] if len(alike) == 1 else None


def embedded_as(code: str, embedded: Iterable[str]) -> str:
    """What to call it to a model with language embeddings."""
    return matching(code, embedded) or code
