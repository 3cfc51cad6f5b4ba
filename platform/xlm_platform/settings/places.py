"""A schedule as a job file writes it: places and values, as in `{0: 0.4, 80%: 0.15}`.

A place is a step, or a percentage of the run.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise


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
