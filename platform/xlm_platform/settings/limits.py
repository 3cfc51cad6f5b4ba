"""How large a job may be. A few hundred bytes of YAML aliases can stand for gigabytes, or for a value with no end."""

from collections.abc import Mapping, Set
from itertools import chain
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node

from xlm_models.errors import UserError

MAX_JOB_BYTES = 2 << 20
MAX_VALUES = 100_000  # Keys count too. Ten thousand sources with a path and a language each are 50,000.
MAX_DEPTH = 32
MAX_CHARACTERS = 16_000_000  # With its aliases written out, or as a Python mapping.


def check_count(values: int, where: str) -> None:
    """Refuse a job of too many values. `where` names it in the message."""
    if values > MAX_VALUES:
        raise UserError(
            f"{where} holds over {MAX_VALUES:,} keys and values, the limit for a job. Each use of an alias counts."
        )


def check_depth(depth: int, where: str) -> None:
    """Refuse a job that is nested too deeply."""
    if depth > MAX_DEPTH:
        raise UserError(f"{where} is nested over {MAX_DEPTH} levels deep, the limit for a job, or contains itself.")


def check_expanded(settings: Any, where: str) -> None:
    """Apply the limits to YAML's nodes or to Python's values, counting a shared part each time that it occurs."""
    values = 1
    characters = 0
    waiting = [(settings, 1)]
    while waiting:
        value, depth = waiting.pop()
        check_depth(depth, where)
        content = _content(value)
        if isinstance(content, str | bytes):
            characters += len(content)
            if characters > MAX_CHARACTERS:
                raise UserError(f"{where} holds over {MAX_CHARACTERS:,} characters, the limit for a job.")
        elif isinstance(content, list | tuple | Set):
            values += len(content)
            check_count(values, where)
            waiting += [(part, depth + 1) for part in content]


def _content(value: Any) -> Any:
    """Return a scalar node's text, a mapping's keys and values as one list, or else the value itself."""
    if isinstance(value, MappingNode):
        return list(chain.from_iterable(value.value))
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    return value.value if isinstance(value, Node) else value
