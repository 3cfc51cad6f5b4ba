"""The report's plots, as PNG."""

import io
import json
import statistics
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from xlm_platform.search.ranking import Ranked
from xlm_platform.search.records import Scoring
from xlm_platform.search.space import settings_at

_GROUPS = {"high": ("high-resource", "#4477aa"), "low": ("low-resource", "#ee7733"), "all": ("all", "#555555")}
_MOST_BARS = 12


def label(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={label(own)}" for key, own in settings_at(value).items())
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def along_axis(name: str, order: Sequence[Any] | None, log: bool, points: Sequence[Ranked], scoring: Scoring) -> bytes:
    """High, low and all, as in the XLM-R paper. Each value has the mean over the other axes. A range has no `order`."""
    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    axes, values = figure.subplots(), [value for value in order or () if any(p.params[name] == value for p in points)]
    for group in (group for group in _GROUPS if group in points[0].summary):
        title, colour = _GROUPS[group]
        if order is None:
            axes.scatter(
                [p.params[name] for p in points], [p.summary[group] for p in points], color=colour, label=title
            )
        else:
            means = [statistics.fmean(p.summary[group] for p in points if p.params[name] == value) for value in values]
            axes.plot(means, "o-", color=colour, label=title)
    if order is not None:
        ticks = [_tick(value) for value in values]
        axes.set_xticks(range(len(values)), ticks, parse_math=False, rotation=90 * (len(values) > _MOST_BARS))
    axes.set_xlabel(name, parse_math=False)
    axes.set(ylabel=_direction(scoring), **{"xscale": "log"} if log else {})
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return _png(figure)


def against_cost(points: Sequence[Ranked], scoring: Scoring) -> bytes:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    costs = {"training FLOPs": [p.flops for p in points], "seconds": [p.seconds for p in points]}
    for axes, (title, values) in zip(figure.subplots(1, 2, sharey=True), costs.items(), strict=True):
        axes.scatter(values, [point.score for point in points], color=_GROUPS["all"][1])
        for rank, (value, point) in enumerate(zip(values, points[:_MOST_BARS], strict=False), 1):
            axes.annotate(str(rank), (value, point.score), (4, 4), textcoords="offset points")
        axes.set(xlabel=title, xlim=(0, 1.1 * max(values)), ymargin=0.1)
    figure.axes[0].set_ylabel(_direction(scoring))
    return _png(figure)


def _tick(value: Any) -> str:
    if not isinstance(value, dict):
        return label(value)[-24:]
    return "\n".join(f"{key.rpartition('.')[2].removeprefix('max_')} {label(own)}"[:24] for key, own in value.items())


def _direction(scoring: Scoring) -> str:
    return f"{scoring.name.replace('_', ' ')} ({'lower' if scoring.sign > 0 else 'higher'} is better)"


def _png(figure: Figure) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # A label may have letters that the font lacks.
        figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()
