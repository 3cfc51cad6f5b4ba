"""A search's points, best first, and whether the best beats the next by more than the noise of seeds and text."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xlm_platform.scores.sampling import differences_by_part, margin_of, mean_sample, t_quantile
from xlm_platform.search.records import Scoring, Trial

Parts = dict[str, list[float]]  # By language.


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


@dataclass(frozen=True)
class Lead:
    """The best point's lead over the next. A margin is half of a 95% interval, or None if it cannot be told."""

    size: float
    seed_margin: float | None
    text_margin: float | None
    wins: int  # In so many languages.
    rests_on: str | None  # The language without which the other point would lead.

    @property
    def margin(self) -> float:
        if self.seed_margin is None or self.text_margin is None:
            return math.inf
        return math.hypot(self.seed_margin, self.text_margin)

    @property
    def is_clear(self) -> bool:
        return self.size > self.margin


def ranked(trials: Sequence[Trial], scoring: Scoring) -> list[Ranked]:
    """List the points, best first. A point of which any seed failed or was stopped is left out."""
    points = [_over_seeds(seeds, scoring.languages) for seeds in _finished(trials)]
    return sorted(points, key=lambda point: scoring.sign * point.score)


def _over_seeds(seeds: Sequence[Trial], languages: Sequence[str]) -> Ranked:
    summary = {name: statistics.fmean(trial.summary[name] for trial in seeds) for name in seeds[0].summary}
    return Ranked(
        params=seeds[0].params,
        score=summary["all"],
        summary=summary,
        languages={code: statistics.fmean(trial.languages[code] for trial in seeds) for code in languages},
        seeds=len(seeds),
        flops=statistics.fmean(trial.flops for trial in seeds),
        seconds=statistics.fmean(trial.seconds for trial in seeds),
    )


def verdict(trials: Sequence[Trial], scoring: Scoring) -> str:
    """Say in a few sentences how far the best point's lead can be trusted."""
    points = ranked(trials, scoring)
    if len(points) < 2:
        return "Only one point finished, so there is nothing to compare it with." if points else "No trial finished."
    lead = lead_of(trials, scoring)
    sentences = [_against_noise(lead)]
    if len(scoring.languages) > 1:
        sentences.append(f"It wins in {lead.wins} of {len(scoring.languages)} languages.")
    if lead.rests_on:
        sentences.append(f"Without {lead.rests_on}, the order flips.")
    return " ".join(sentences)


def lead_of(trials: Sequence[Trial], scoring: Scoring) -> Lead:
    """Compare the best point with the next. There must be two."""
    finished = _finished(trials)
    best, second = ranked(trials, scoring)[:2]
    by_language = {code: scoring.sign * (second.languages[code] - best.languages[code]) for code in scoring.languages}
    largest = max(by_language, key=by_language.__getitem__)
    return Lead(
        size=abs(best.score - second.score),
        seed_margin=_seed_margin(finished, best.seeds, second.seeds),
        text_margin=_text_margin(_parts(trials, best), _parts(trials, second), by_language),
        wins=sum(lead > 0 for lead in by_language.values()),
        rests_on=largest if sum(by_language.values()) < by_language[largest] else None,
    )


def _against_noise(lead: Lead) -> str:
    opening = f"The best leads the next by {lead.size:.4f}"
    if lead.seed_margin is None:
        return f"{opening}. With one seed, that may be noise: set search.seeds=2 or more."
    if lead.text_margin is None:
        return f"{opening}. On so little text, that may be noise: score on more."
    return (
        f"{opening}, which is {'more than' if lead.is_clear else 'within'} the noise (±{lead.margin:.4f} at 95%: "
        f"±{lead.seed_margin:.4f} from seeds and ±{lead.text_margin:.4f} from the choice of text)."
    )


def _seed_margin(finished: Sequence[Sequence[Trial]], first_seeds: int, second_seeds: int) -> float | None:
    """Return a t-test's margin, with the variance between seeds pooled over all points."""
    repeated = [[trial.summary["all"] for trial in seeds] for seeds in finished if len(seeds) > 1]
    if not repeated:
        return None
    freedom = [len(scores) - 1 for scores in repeated]
    variance = statistics.fmean(map(statistics.variance, repeated), freedom)
    return t_quantile(sum(freedom)) * (variance * (1 / first_seeds + 1 / second_seeds)) ** 0.5


def _text_margin(first: Parts, second: Parts, by_language: dict[str, float]) -> float | None:
    """Return a paired t-test's margin over the parts of the text, or over the languages if one has no parts."""
    has_parts = all(first.get(code) and second.get(code) for code in by_language)
    differences = differences_by_part(first, second) if has_parts else list(by_language.values())
    return margin_of(differences) if len(differences) > 1 else None


def _parts(trials: Sequence[Trial], point: Ranked) -> Parts:
    """Average each part's score over the point's seeds."""
    seeds = [trial for trial in trials if trial.params == point.params and trial.status == "finished"]
    return {code: mean_sample([trial.samples.get(code) for trial in seeds]).parts for code in point.languages}


def _finished(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Group the finished trials by point, without the points of which a seed failed or was stopped."""
    out = {trial.point for trial in trials if trial.status in ("failed", "stopped")}
    by_point = defaultdict(list)
    for trial in trials:
        if trial.status == "finished" and trial.point not in out:
            by_point[trial.point].append(trial)
    return list(by_point.values())
