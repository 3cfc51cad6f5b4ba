"""A search's points, best first, and whether the best beats the next by more than seed noise."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xlm_platform.search.records import Scoring, Trial


@dataclass(frozen=True)
class Ranked:
    """A point, with means over its finished trials."""

    params: dict[str, Any]
    score: float
    summary: dict[str, float]
    languages: dict[str, float]
    seeds: int
    flops: float
    seconds: float


def ranked(trials: Sequence[Trial], scoring: Scoring) -> list[Ranked]:
    """A point of which any seed failed cannot win."""
    points = [
        Ranked(
            own[0].params,
            statistics.fmean(trial.summary["all"] for trial in own),
            {name: statistics.fmean(trial.summary[name] for trial in own) for name in own[0].summary},
            {code: statistics.fmean(trial.languages[code] for trial in own) for code in scoring.languages},
            len(own),
            statistics.fmean(trial.flops for trial in own),
            statistics.fmean(trial.seconds for trial in own),
        )
        for own in _finished(trials)
    ]
    return sorted(points, key=lambda point: scoring.sign * point.score)


def seed_noise(trials: Sequence[Trial]) -> float | None:
    """The standard deviation between seeds of one point, pooled over the points."""
    repeated = [[trial.summary["all"] for trial in own] for own in _finished(trials) if len(own) > 1]
    if not repeated:
        return None
    return statistics.fmean(map(statistics.variance, repeated), [len(own) - 1 for own in repeated]) ** 0.5


def verdict(points: Sequence[Ranked], noise: float | None) -> str:
    if len(points) < 2:
        return "Only one point finished, so there is nothing to compare it with." if points else "No trial finished."
    best, second = points[:2]
    lead = f"The best leads the next by {abs(best.score - second.score):.4f}"
    if noise is None:
        return f"{lead}. With one seed, that cannot be told from noise: set search.seeds=2 or more."
    margin = 2 * noise * (1 / best.seeds + 1 / second.seeds) ** 0.5
    outcome = "more than" if abs(best.score - second.score) > margin else "within"
    return f"{lead}, which is {outcome} seed noise (two standard errors are {margin:.4f})."


def _finished(trials: Sequence[Trial]) -> list[list[Trial]]:
    failed, by_point = {trial.point for trial in trials if trial.status == "failed"}, defaultdict(list)
    for trial in trials:
        if trial.status == "finished" and trial.point not in failed:
            by_point[trial.point].append(trial)
    return list(by_point.values())
