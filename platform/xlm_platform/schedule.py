"""One way to write a value that changes over a run, for the learning rate, the masking rate, the batch size and alpha.

A schedule maps places to values, with straight lines between them: `{0: 0.4, 80%: 0.15}`. A place is a step, or a
percentage of the run.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass(frozen=True)
class Schedule:
    """In absolute steps. Level before the first point, and after the last unless it falls as step^-½ from there."""

    steps: list[int]
    values: list[float]
    inverse_sqrt: bool = False

    @classmethod
    def of(cls, written: float | Mapping[str, float], start: int, end: int) -> "Schedule":
        """A constant or a written schedule, laid over the steps from `start` to `end`."""
        if not isinstance(written, Mapping):
            return cls([start], [written])
        points = {start + round(offset(place, end - start)): value for place, value in written.items()}
        return cls(list(points), list(points.values()))

    def at(self, step: int) -> float:
        value = float(np.interp(step, self.steps, self.values))
        return value * min(1.0, (self.steps[-1] + 1) / (step + 1)) ** 0.5 if self.inverse_sqrt else value


def offset(place: str, steps: int) -> float:
    if not re.fullmatch(r"\d+|\d+(\.\d+)?%", place):
        raise ValueError(f"has the place {place}, which is neither a step nor a percentage such as 50%")
    return float(place[:-1]) * steps / 100 if place.endswith("%") else int(place)


def check_places(written: Sequence[str], steps: int) -> None:
    offsets = [offset(place, steps) for place in written]
    if any(earlier >= later for earlier, later in pairwise(offsets)) or offsets[-1] > steps:
        raise ValueError(f"has the places {', '.join(written)}, which should rise and lie within the {steps:,} steps")


def highest(written: float | Mapping[str, float]) -> float:
    return max(written.values()) if isinstance(written, Mapping) else written


def lowest(written: float | Mapping[str, float]) -> float:
    return min(written.values()) if isinstance(written, Mapping) else written
