"""The report's plots, as PNG."""

import io
import json
import statistics
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from xlm_platform.search.ranking import Ranked
from xlm_platform.search.records import Scoring
from xlm_platform.search.space import settings_at
from xlm_platform.settings.search import Range

_GROUPS = {"high": ("high-resource", "#4477aa"), "low": ("low-resource", "#ee7733"), "all": ("all", "#555555")}
_MOST_LABELS = 12


def label(value: Any) -> str:
    """Write a point, or one value of an axis, for people to read."""
    if isinstance(value, dict):
        return ", ".join(f"{key}={label(inner)}" for key, inner in settings_at(value).items())
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def along_axis(name: str, axis: list[Any] | Range, points: Sequence[Ranked], scoring: Scoring) -> bytes:
    """Plot the high-resource, the low-resource and all languages along one axis, as the XLM-R paper does."""
    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    axes = figure.subplots()
    groups = [group for group in _GROUPS if group in points[0].summary]
    if isinstance(axis, Range):
        _scatter(axes, name, groups, points)
        axes.set_xscale("log" if axis.log else "linear")
    else:
        _lines_of_means(axes, name, axis, groups, points)
    axes.set_xlabel(name, parse_math=False)
    axes.set_ylabel(_direction(scoring))
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return _png(figure)


def _scatter(axes: Axes, name: str, groups: Sequence[str], points: Sequence[Ranked]) -> None:
    values = [point.params[name] for point in points]
    for group in groups:
        title, colour = _GROUPS[group]
        axes.scatter(values, [point.summary[group] for point in points], color=colour, label=title)


def _lines_of_means(axes: Axes, name: str, values: list[Any], groups: Sequence[str], points: Sequence[Ranked]) -> None:
    """Plot each value that was tried at its mean over the other axes."""
    tried = [value for value in values if any(point.params[name] == value for point in points)]
    points_by_value = [[point for point in points if point.params[name] == value] for value in tried]
    for group in groups:
        title, colour = _GROUPS[group]
        means = [statistics.fmean(point.summary[group] for point in of_value) for of_value in points_by_value]
        axes.plot(means, "o-", color=colour, label=title)
    rotation = 90 if len(tried) > _MOST_LABELS else 0
    axes.set_xticks(range(len(tried)), list(map(_tick, tried)), parse_math=False, rotation=rotation)


def against_cost(points: Sequence[Ranked], scoring: Scoring) -> bytes:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    costs = {"training FLOPs": [point.flops for point in points], "seconds": [point.seconds for point in points]}
    for axes, (title, values) in zip(figure.subplots(1, 2, sharey=True), costs.items(), strict=True):
        axes.scatter(values, [point.score for point in points], color=_GROUPS["all"][1])
        for rank, (value, point) in enumerate(zip(values, points[:_MOST_LABELS], strict=False), 1):
            axes.annotate(str(rank), (value, point.score), (4, 4), textcoords="offset points")
        axes.set(xlabel=title, xlim=(0, 1.1 * max(values)), ymargin=0.1)
    figure.axes[0].set_ylabel(_direction(scoring))
    return _png(figure)


def _tick(value: Any) -> str:
    if not isinstance(value, dict):
        return label(value)[-24:]
    short_names = {key: key.rpartition(".")[2].removeprefix("max_") for key in value}
    return "\n".join(f"{short_names[key]} {label(inner)}"[:24] for key, inner in value.items())


def _direction(scoring: Scoring) -> str:
    return f"{scoring.name.replace('_', ' ')} ({'lower' if scoring.sign > 0 else 'higher'} is better)"


def _png(figure: Figure) -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # A label may have letters that the font lacks.
        figure.savefig(image, format="png", dpi=120)
    return image.getvalue()
