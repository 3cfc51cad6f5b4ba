"""Tags that mark entities, in the schemes BIO, BIOES, BILOU and BMES."""

import re
from collections.abc import Iterator, Mapping, Sequence

OUTSIDE = "O"
_TAG = re.compile(r"(?P<position>[BIESLUM])(?:[-_](?P<type>\S+))?")
_IN_BIOES = {"L": "E", "U": "S", "M": "I"}
_UNTYPED = "_"


def is_entity_tag(tag: str) -> bool:
    return tag == OUTSIDE or bool(_TAG.fullmatch(tag))


def entity_type(tag: str) -> str | None:
    """Return PER for B-PER, and None for a tag that has no type."""
    match = _TAG.fullmatch(tag)
    return match["type"] if match else None


def marks_entities(counts: Mapping[str, int]) -> bool:
    """Tell from each tag's words whether the tags are meant to mark entities, even if some of them are strays."""
    typed = sum(entity_type(tag) is not None for tag in counts)
    is_mostly_outside = 2 * (counts.get(OUTSIDE, 0) + counts.get("0", 0)) > sum(counts.values())
    is_bare_scheme = {"B", "I"} <= counts.keys() and len(counts) <= 6
    return 2 * typed >= len(counts) or is_mostly_outside or is_bare_scheme


def entities(tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """Yield each entity's start, end and type. As in CoNLL's script, I- after another type or after O begins one."""
    start = 0
    open_type = None
    is_closed = False
    for index, tag in enumerate([*tags, OUTSIDE]):
        position, type_ = _taken_apart(tag)
        if type_ != open_type or position in ("B", "S") or is_closed:
            if open_type:
                yield start, index, open_type
            start = index
            open_type = type_
        is_closed = position in ("E", "S")


def _taken_apart(tag: str) -> tuple[str, str | None]:
    """Return a tag's position in its entity, as BIOES writes it, and the entity's type."""
    match = _TAG.fullmatch(tag)
    if not match:
        return OUTSIDE, None
    return _IN_BIOES.get(match["position"], match["position"]), match["type"] or _UNTYPED
