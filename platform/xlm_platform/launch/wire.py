"""What the launcher and a rank say to each other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

# From a device, a rank, their number and a function that says when to save and end, to events.
Work = Callable[[Any, int, int, Callable[[], bool]], Iterator[Any]]


@dataclass(frozen=True)
class Placed:
    node: str
