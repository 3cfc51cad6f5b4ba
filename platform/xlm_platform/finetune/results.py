"""The fine-tunings that a job asks for, and the table that they add up to."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from xlm_platform.languages.codes import matching
from xlm_platform.models.find import pinned
from xlm_platform.scores.sampling import Sample
from xlm_platform.scores.version import ScoringVersion
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.tasks.dataset import Dataset
from xlm_platform.train.events import Event


@dataclass(frozen=True)
class TaskTrial:
    """One model, trained once."""

    name: str  # Its folder in the run.
    model: str
    weights: str  # A run that is still training has become one checkpoint.
    identity: str  # It changes when those weights do.
    seed: int
    train: list[str]
    test: list[str]


@dataclass(frozen=True)
class Started:
    trial: TaskTrial
    steps: int


@dataclass(frozen=True)
class Outcome:
    trial: TaskTrial
    step: int  # The best on dev.
    dev: float
    languages: dict[str, dict[str, float]]
    only_answers: dict[str, str]  # In the languages where it gave one label to everything.
    tokens_per_second: float
    samples: dict[str, Sample] = field(default_factory=dict)  # The text behind each language's main metric.
    scoring_version: ScoringVersion = 0


TaskEvent = Event | Started | Outcome


@dataclass(frozen=True)
class Table:
    """Means over seeds. A spread is the standard deviation over seeds of the main metric, and None for one seed."""

    languages: dict[str, dict[str, float | None]]  # Each metric, `spread`, and the `gap` to the source language.
    mean: float
    spread: float | None
    gap: float | None  # The source language's score less the mean of the others'.
    seeds: list[dict[str, float]]
    warnings: list[str]


def trials_of(job: FinetuneJob, dataset: Dataset) -> list[TaskTrial]:
    """List a trial for each model and seed, and under translate-train for each language too."""
    groups = _language_groups(job.task.protocol, dataset)
    models = dict.fromkeys([job.model.origin, *(job.model.baselines or ())])
    trials = []
    for number, model in enumerate(models):
        prefix = f"baseline{number}-" if number else ""
        weights, identity = pinned(model)
        for seed in range(job.train.seed, job.train.seed + job.train.seeds):
            for suffix, (train, test) in groups.items():
                trials.append(TaskTrial(f"{prefix}seed{seed}{suffix}", model, weights, identity, seed, train, test))
    return trials


def _language_groups(protocol: str, dataset: Dataset) -> dict[str, tuple[list[str], list[str]]]:
    """Return the languages that each trial trains and tests on, by the end of its name."""
    if protocol != "translate-train":
        return {"": (list(dataset.train), list(dataset.test))}
    groups = {}
    for index, code in enumerate(dataset.train):
        if tested := [other for other in dataset.test if matching(other, dataset.train) == code]:
            groups[f"-{index}"] = [code], tested
    return groups


def table_of(outcomes: Sequence[Outcome], dataset: Dataset) -> Table:
    """Add up the outcomes of one model."""
    by_seed: dict[int, dict[str, dict[str, float]]] = defaultdict(dict)
    for outcome in outcomes:
        by_seed[outcome.trial.seed] |= outcome.languages
    metric = dataset.metric
    seeds = [{code: results[code][metric] for code in dataset.test} for results in by_seed.values()]
    means = {code: statistics.fmean(seed[code] for seed in seeds) for code in dataset.test}
    source = matching(dataset.source, means)
    languages = {}
    for code, mean in means.items():
        languages[code] = _over_seeds([results[code] for results in by_seed.values()], metric)
        languages[code]["gap"] = means[source] - mean if source else None
    return Table(
        languages=languages,
        mean=statistics.fmean(means.values()),
        spread=_spread([statistics.fmean(seed.values()) for seed in seeds]),
        gap=_transfer_gap(means, source),
        seeds=seeds,
        warnings=[_collapse(outcome) for outcome in outcomes if outcome.only_answers],
    )


def _over_seeds(results: Sequence[dict[str, float]], metric: str) -> dict[str, float | None]:
    """Return the mean of each of one language's metrics, and the spread of the main one."""
    means: dict[str, float | None] = {name: statistics.fmean(seed[name] for seed in results) for name in results[0]}
    return means | {"spread": _spread([seed[metric] for seed in results])}


def _transfer_gap(means: dict[str, float], source: str | None) -> float | None:
    others = [mean for code, mean in means.items() if code != source]
    return means[source] - statistics.fmean(others) if source and others else None


def _spread(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None


def _collapse(outcome: Outcome) -> str:
    answers = outcome.only_answers
    where = "" if len(answers) == len(outcome.languages) else f" in {', '.join(answers)}"
    return (
        f"{outcome.trial.name} collapsed to one class: it answers {' or '.join(sorted(set(answers.values())))} to "
        f"everything{where}, so that score means nothing. Lower train.lr, or train for longer."
    )
