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
    """A point of which any seed failed or was stopped cannot win."""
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


def verdict(trials: Sequence[Trial], scoring: Scoring) -> str:
    """A t-test of the best point against the next, with the variance between seeds pooled over all points."""
    from scipy import stats

    if len(points := ranked(trials, scoring)) < 2:
        return "Only one point finished, so there is nothing to compare it with." if points else "No trial finished."
    best, second = points[:2]
    lead = abs(best.score - second.score)
    if not (repeated := [[trial.summary["all"] for trial in own] for own in _finished(trials) if len(own) > 1]):
        return f"The best leads the next by {lead:.4f}. With one seed, that may be noise: set search.seeds=2 or more."
    freedom = [len(own) - 1 for own in repeated]
    variance = statistics.fmean(map(statistics.variance, repeated), freedom)
    margin = stats.t.ppf(0.975, sum(freedom)) * (variance * (1 / best.seeds + 1 / second.seeds)) ** 0.5
    outcome = "more than" if lead > margin else "within"
    return f"The best leads the next by {lead:.4f}, which is {outcome} seed noise (±{margin:.4f} at 95%)."


def _finished(trials: Sequence[Trial]) -> list[list[Trial]]:
    out, by_point = {trial.point for trial in trials if trial.status in ("failed", "stopped")}, defaultdict(list)
    for trial in trials:
        if trial.status == "finished" and trial.point not in out:
            by_point[trial.point].append(trial)
    return list(by_point.values())
