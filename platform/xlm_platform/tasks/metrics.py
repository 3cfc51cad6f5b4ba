"""How predictions are scored. Each measure is 1 at best."""

import warnings
from collections.abc import Sequence

import numpy as np

from xlm_models.config import Task
from xlm_platform.scores.sampling import PARTS, Sample, sample_of
from xlm_platform.tasks.tags import entities, is_entity_tag

Labels = Sequence[Sequence[str]]  # For each example, one or one a word.


def metrics_for(task: Task) -> list[str]:
    """Return the measures that fit a task, the usual one first."""
    if task.kind == "regression":
        return ["pearson", "spearman"]
    if task.kind == "tagging":
        return ["entity_f1", "accuracy"] if all(map(is_entity_tag, task.labels)) else ["accuracy"]
    return ["accuracy", "f1", "matthews"]


def measure(task: Task, truth: Labels, predicted: Labels) -> dict[str, float]:
    """Compute each of the task's measures.

    `f1` is that of the second of two labels, and else the mean over labels. An undefined correlation is 0.
    """
    from scipy import stats
    from sklearn import metrics

    true = np.array(_flat(truth))
    guessed = np.array(_flat(predicted))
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
    """Score parts of the examples. Every tenth example makes a part, since many test sets are sorted by label."""
    order = [index for first in range(PARTS) for index in range(first, len(truth), PARTS)]

    def score(part: slice) -> float:
        rows = order[part]
        scores = measure(task, [truth[row] for row in rows], [predicted[row] for row in rows])
        return scores[metric]

    return sample_of(len(truth), score)


def only_answer(truth: Labels, predicted: Labels) -> str | None:
    """Return the label that a model gives to everything, if it has collapsed so."""
    answers = set(_flat(predicted))
    return min(answers) if len(answers) == 1 and len(set(_flat(truth))) > 1 else None


def _flat(labels: Labels) -> list[str]:
    return [label for of_example in labels for label in of_example]


def _entity_f1(truth: Labels, predicted: Labels) -> float:
    true = _entities_by_row(truth)
    guessed = _entities_by_row(predicted)
    return 2 * len(true & guessed) / max(1, len(true) + len(guessed))


def _entities_by_row(labels: Labels) -> set[tuple[int, int, int, str]]:
    return {(row, *entity) for row, tags in enumerate(labels) for entity in entities(tags)}
