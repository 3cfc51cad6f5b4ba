"""A search's axes, its points, and the job at a point."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xlm_models.errors import UserError
from xlm_platform.settings.errors import UnknownSetting
from xlm_platform.settings.load import load_job
from xlm_platform.settings.pretraining import Job
from xlm_platform.settings.search import Range

MAX_POINTS, MAX_PREPARATIONS = 10_000, 200
_RANGE_VALUES = 6
_SHARED = ("name.", "storage.", "search.", "tracking.", "evaluate.", "cluster.device.")
_SHARED_TOO = ("train.patience.", "train.valid_every.")  # A trial is validated where it is scored.
# Each value of these needs its own prepared data, which is made before any trial starts.
_PREPARING = ("vocab.", "recipe", "model.from", "data.text", "data.valid", "data.parallel", "data.languages")
_PREPARING_TOO = ("data.aliases", "data.max_bytes", "data.max_languages", "data.held_out")

Point = dict[str, Any]  # A value for each axis.


@dataclass(frozen=True)
class Space:
    """An axis is a key of the job file with a list or a range, or any name with a list of several keys' values."""

    axes: dict[str, list[Any] | Range]

    @classmethod
    def of(cls, job: Job) -> "Space":
        if not job.search.space:
            raise UserError("There is nothing to search. Add search.space, as in {data.alpha: [0.3, 0.7]}.")
        space = cls({name: _usable(name, axis) for name, axis in job.search.space.items()})
        if fixed := [
            key for key in space.keys if f"{key}.".startswith(_SHARED + _SHARED_TOO) and key != "evaluate.layer"
        ]:
            raise UserError(f"search.space has {min(fixed)}, which is the same for all trials.")
        for name, axis in space.axes.items():
            for value in [axis.at(0)] if isinstance(axis, Range) else axis:
                try:
                    job_at(job, {name: value})
                except UnknownSetting as error:
                    raise UserError(f"In search.space: {error}") from None
                except UserError:
                    pass  # It may fit with other values, and otherwise its trials fail alone.
        return space

    @property
    def has_ranges(self) -> bool:
        return any(isinstance(axis, Range) for axis in self.axes.values())

    @property
    def size(self) -> float:
        return (
            math.inf
            if self.has_ranges
            else math.prod(len(axis) for axis in self.axes.values() if isinstance(axis, list))
        )

    def grid(self, names: list[str] | None = None) -> list[Point]:
        lists = {
            name: axis
            for name, axis in self.axes.items()
            if isinstance(axis, list) and (names is None or name in names)
        }
        if math.prod(map(len, lists.values())) > MAX_POINTS:
            raise UserError(f"The grid has over {MAX_POINTS:,} points. Set search.method=random and search.trials.")
        return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]

    def random(self, seed: int) -> Iterator[Point]:
        """No point comes twice. It ends when new ones are no longer found."""
        rng, seen, misses = np.random.default_rng(seed), set(), 0
        while misses < 1000:
            point = {
                name: axis.at(rng.random()) if isinstance(axis, Range) else axis[rng.integers(len(axis))]
                for name, axis in self.axes.items()
            }
            misses = misses + 1 if json.dumps(point) in seen else 0
            if not misses:
                seen.add(json.dumps(point))
                yield point

    def holds(self, point: Point) -> bool:
        return point.keys() == self.axes.keys() and all(
            axis.min <= point[name] <= axis.max if isinstance(axis, Range) else point[name] in axis
            for name, axis in self.axes.items()
        )

    def preparations(self, points: list[Point] | None = None) -> list[Point]:
        """Each combination of the values that prepared data depends on, among `points` or in the whole space."""
        names = [
            name
            for name, axis in self.axes.items()
            if isinstance(axis, list) and any(_prepares(key) for value in axis for key in settings_at({name: value}))
        ]
        parts = self.grid(names) if points is None else [{name: point[name] for name in names} for point in points]
        if len(distinct := {json.dumps(part): part for part in parts}) > MAX_PREPARATIONS:
            raise UserError(
                f"The search would prepare the corpus in {len(distinct):,} ways, and the limit is {MAX_PREPARATIONS}. "
                f"List fewer values for {', '.join(names)}."
            )
        return list(distinct.values())

    def single_changes(self) -> list[Point]:
        """List the job's own point, and each that sets one axis alone. A range gives its highest value."""
        values = {name: axis if isinstance(axis, list) else [axis.max] for name, axis in self.axes.items()}
        return [{}, *({name: value} for name, of_axis in values.items() for value in of_axis)]

    @property
    def keys(self) -> set[str]:
        return {
            key
            for name, axis in self.axes.items()
            for value in ([0] if isinstance(axis, Range) else axis)
            for key in settings_at({name: value})
        }


def settings_at(point: Mapping[str, Any]) -> dict[str, Any]:
    """Give each setting under its dotted key, however the point groups them."""
    settings: dict[str, Any] = {}
    for name, value in point.items():
        together = isinstance(value, dict) and name.partition(".")[0] not in Job.model_fields
        for key, setting in (value if together else {name: value}).items():
            is_section = key in Job.sections() and isinstance(setting, dict)
            settings |= {f"{key}.{inner}": leaf for inner, leaf in setting.items()} if is_section else {key: setting}
    return settings


def job_at(job: Job, point: Mapping[str, Any]) -> Job:
    """A plain job, with no search section."""
    plain = {name: value for name, value in job.model_dump(exclude_unset=True).items() if name != "search"}
    return load_job(
        plain, [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings_at(point).items()]
    )


def _prepares(key: str) -> bool:
    return key.startswith((*_PREPARING, *_PREPARING_TOO)) or key in ("vocab", "data", "model")


def _usable(name: str, axis: list[Any] | Range) -> list[Any] | Range:
    """Some ranges become lists."""
    if isinstance(axis, Range) and _prepares(name):
        return list(dict.fromkeys(axis.at(index / (_RANGE_VALUES - 1)) for index in range(_RANGE_VALUES)))
    if isinstance(axis, Range) and name == "model.width":  # The others cannot be split into heads.
        widths = [*range(8, 128, 8), *range(128, 1 << 16, 64)]
        return [width for width in widths if axis.min <= width <= axis.max] or [axis.min]
    return axis
