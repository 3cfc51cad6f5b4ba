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


@dataclass(frozen=True)
class TaskTrial:
    """One model, trained once."""

    name: str  # Its folder in the run.
    model: str
    weights: str  # A run that is still training has become one checkpoint.
    identity: str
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
    groups = [("", list(dataset.train), list(dataset.test))]
    if job.task.protocol == "translate-train":
        groups = [
            (f"-{index}", [code], [c for c in dataset.test if matching(c, dataset.train) == code])
            for index, code in enumerate(dataset.train)
        ]
    pins = {model: pinned(model) for model in [job.model.origin, *(job.model.baselines or ())]}
    return [
        TaskTrial(f"{f'baseline{number}-' if number else ''}seed{seed}{suffix}", model, *pins[model], seed, train, test)
        for number, model in enumerate(pins)
        for seed in range(job.train.seed, job.train.seed + job.train.seeds)
        for suffix, train, test in groups
        if test
    ]


def table_of(outcomes: Sequence[Outcome], dataset: Dataset) -> Table:
    by_seed: dict[int, dict[str, dict[str, float]]] = defaultdict(dict)
    for outcome in outcomes:
        by_seed[outcome.trial.seed] |= outcome.languages
    runs, metric = list(by_seed.values()), dataset.metric
    seeds = [{code: run[code][metric] for code in dataset.test} for run in runs]
    means = {code: statistics.fmean(seed[code] for seed in seeds) for code in dataset.test}
    source = matching(dataset.source, means)
    languages: dict[str, dict[str, float | None]] = {
        code: {
            **{name: statistics.fmean(run[code][name] for run in runs) for name in runs[0][code]},
            "spread": _spread([seed[code] for seed in seeds]),
            "gap": means[source] - means[code] if source else None,
        }
        for code in means
    }
    others = [mean for code, mean in means.items() if code != source]
    return Table(
        languages,
        statistics.fmean(means.values()),
        _spread([statistics.fmean(seed.values()) for seed in seeds]),
        means[source] - statistics.fmean(others) if source and others else None,
        seeds,
        [_collapse(outcome) for outcome in outcomes if outcome.only_answers],
    )


def _spread(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None


def _collapse(outcome: Outcome) -> str:
    answers = outcome.only_answers
    where = "" if len(answers) == len(outcome.languages) else f" in {', '.join(answers)}"
    return (
        f"{outcome.trial.name} collapsed to one class: it answers {' or '.join(sorted(set(answers.values())))} to "
        f"everything{where}, so that score means nothing. Lower train.lr, or train for longer."
    )
