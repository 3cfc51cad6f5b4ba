"""How predictions are scored. Each measure is 1 at best."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from xlm_models.config import Task
from xlm_platform.scores.sampling import PARTS, Sample, sample_of
from xlm_platform.tasks.formats import BIO_TAG

Labels = Sequence[Sequence[str]]  # For each example, one or one a word.


def metrics_for(task: Task) -> list[str]:
    """The usual one first."""
    if task.kind == "regression":
        return ["pearson", "spearman"]
    if task.kind == "tagging":
        return ["entity_f1", "accuracy"] if all(map(BIO_TAG.fullmatch, task.labels)) else ["accuracy"]
    return ["accuracy", "f1", "matthews"]


def measure(task: Task, truth: Labels, predicted: Labels) -> dict[str, float]:
    """`f1` is that of the second of two labels, and else the mean over labels. An undefined correlation is 0."""
    from scipy import stats
    from sklearn import metrics

    true, guessed = (np.array([label for own in labels for label in own]) for labels in (truth, predicted))
    average = {"labels": task.labels[1:] if len(task.labels) == 2 else None, "average": "macro", "zero_division": 0}
    formulas = {
        "accuracy": lambda: (true == guessed).mean(),
        "f1": lambda: metrics.f1_score(true, guessed, **average),
        "matthews": lambda: metrics.matthews_corrcoef(true, guessed),
        "pearson": lambda: np.corrcoef(true.astype(float), guessed.astype(float))[0, 1],
        "spearman": lambda: stats.spearmanr(true.astype(float), guessed.astype(float))[0],
        "entity_f1": lambda: _entity_f1(truth, predicted),
    }
    with warnings.catch_warnings(action="ignore"):
        return {name: float(np.nan_to_num(formulas[name]())) for name in metrics_for(task)}


def sample_of_predictions(task: Task, metric: str, truth: Labels, predicted: Labels) -> Sample:
    """Every tenth example makes a part, since many test sets are sorted by their labels."""
    order = [index for first in range(PARTS) for index in range(first, len(truth), PARTS)]

    def score(part: slice) -> float:
        return measure(task, [truth[index] for index in order[part]], [predicted[index] for index in order[part]])[
            metric
        ]

    return sample_of(len(truth), score)


def only_answer(truth: Labels, predicted: Labels) -> str | None:
    """The label that a model gives to everything, if it has collapsed so."""
    true, guessed = ({label for own in labels for label in own} for labels in (truth, predicted))
    return min(guessed) if len(guessed) == 1 < len(true) else None


def _entity_f1(truth: Labels, predicted: Labels) -> float:
    true, guessed = (
        {(row, *entity) for row, tags in enumerate(own) for entity in _entities(tags)} for own in (truth, predicted)
    )
    return 2 * len(true & guessed) / max(1, len(true) + len(guessed))


def _entities(tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """As CoNLL's script has them: I- after another type or after O also begins one."""
    start, kind, closed = 0, "", False
    for index, tag in enumerate([*tags, "O"]):
        prefix, _, own = tag.partition("-")
        if own != kind or prefix in "BS" or closed:
            if kind:
                yield start, index, kind
            start, kind = index, own
        closed = prefix in "ES"
