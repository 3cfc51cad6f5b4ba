"""What a search stores: a record for each trial, from which it resumes, stops poor trials and makes its report."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from xlm_platform.scores.sampling import Sample
from xlm_platform.scores.version import ScoringVersion
from xlm_platform.storage.cache import key_of
from xlm_platform.storage.lease import Lease
from xlm_platform.storage.location import Location

Status = Literal["running", "finished", "stopped", "failed"]
RUNGS = (1, 2, 4)  # In eighths of a trial's steps.
EIGHTHS = 8
SCORED_LANGUAGES = "the scored languages"  # A key in a search's stored settings.


class Paused(Exception):
    """The search was asked to stop, and what there was to save is saved."""


@dataclass(frozen=True)
class SearchRecord:
    settings: dict[str, Any]
    digests: dict[str, str]
    mlflow_run_id: str
    scoring_version: ScoringVersion = 0
    modernbert_layers: bool = False  # Whether `modern` has ModernBERT's local layers. In format 1 it has not.


@dataclass(frozen=True)
class Scoring:
    """The same for every trial."""

    name: str
    languages: list[str]
    high: list[str]
    low: list[str]
    too_little_text: dict[str, int] = field(default_factory=dict)  # The languages that do not count, and their sizes.

    @property
    def unit(self) -> str:
        """What the size of a language's text is counted in."""
        return {"bits_per_byte": "words", "loss": "masked tokens", "retrieval": "sentences"}.get(self.name, "examples")

    @property
    def sign(self) -> int:
        """Times this, lower is better."""
        return 1 if self.name in ("bits_per_byte", "loss") else -1

    def summary(self, scores: dict[str, float]) -> dict[str, float]:
        groups = {"all": self.languages, "high": self.high, "low": self.low}
        means = {name: statistics.fmean(scores[code] for code in codes) for name, codes in groups.items() if codes}
        return means | {"worst": max((scores[code] for code in self.languages), key=lambda score: self.sign * score)}


@dataclass(frozen=True)
class Trial:
    params: dict[str, Any]
    seed: int
    status: Status = "running"
    score: float | None = None  # The mean over languages, where it ended.
    reason: str | None = None
    summary: dict[str, float] = field(default_factory=dict)
    languages: dict[str, float] = field(default_factory=dict)
    rungs: dict[int, float] = field(default_factory=dict)
    planned_steps: int = 0
    steps: int = 0
    parameters: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    samples: dict[str, Sample] = field(default_factory=dict)  # The text behind each language's score.
    found_damage: bool = False  # In the prepared data, which is then verified before the trial goes on.

    @property
    def point(self) -> str:
        return json.dumps(self.params, sort_keys=True)

    @property
    def name(self) -> str:
        return f"{key_of(self.params)[:10]}-{self.seed}"


@dataclass(frozen=True)
class Trials:
    root: Location
    lease: Lease | None = None

    def get(self, trial: Trial) -> Trial:
        return (self.root / trial.name / "trial.json").read_record(Trial) or trial

    def put(self, trial: Trial) -> Trial:
        if self.lease:
            self.lease.check()
        (self.root / trial.name / "trial.json").write_record(trial)
        return trial

    def all(self) -> list[Trial]:
        return [found for child in self.root.children() if (found := (child / "trial.json").read_record(Trial))]


def falls_behind(trial: Trial, rung: int, others: Sequence[Trial], sign: int) -> bool:
    """ASHA: only the best third of the points that have reached a rung go on from it.

    Trials decide this themselves, from the records. Ray Tune's scheduler would end them from outside, which leaks the
    workers of a Ray Train run, and would forget its rungs when the search is killed. A point's seeds share one fate.
    """
    everyone = {one.name: one for one in [*others, trial]}.values()
    for sibling in (one for one in everyone if one.point == trial.point and one.seed != trial.seed):
        if sibling.status == "finished" or max(sibling.rungs, default=0) > rung:
            return False
        if sibling.status == "stopped":
            return True
    reached: dict[str, list[float]] = {}
    for one in (one for one in everyone if rung in one.rungs):
        reached.setdefault(one.point, []).append(sign * one.rungs[rung])
    means = {point: statistics.fmean(scores) for point, scores in reached.items()}
    return sum(mean < means[trial.point] for mean in means.values()) >= math.ceil(len(means) / 3)
