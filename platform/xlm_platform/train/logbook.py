"""What a run puts into MLflow, and under which names.

MLflow's UI makes a section of each prefix. So a measure's languages share one (`valid_loss/sw`), and the few
charts that most people want have `train/` and `valid/` to themselves.
"""

import re
from typing import Any

from xlm_platform.tracking import Tracker
from xlm_platform.train.events import Event, Progress, Saved, Score, Validated, mean_of
from xlm_platform.train.recipe import peak_lr
from xlm_platform.train.run import Run


def parameters_of(run: Run) -> dict[str, Any]:
    settings = {key: value for key, value in run.job.flat().items() if not key.startswith("tracking.")}
    # A parameter cannot change, so each later phase adds its own.
    later = {f"train.steps.phase{number}": phase.end for number, phase in enumerate(run.plan.phases[1:], 2)}
    return (
        settings
        | later
        | {
            "data.text": ", ".join(source.path for source in run.job.data.text),
            "data.languages": " ".join(run.corpus.languages),
            "data.digest": run.corpus.digest,
            "vocab.size": run.corpus.vocabulary.size,
            "model.parameters": run.config.parameters,
            "train.lr": peak_lr(run.job),
            "train.warmup_steps": run.plan.phases[0].lr.steps[1] + 1,
        }
    )


def log_event(tracker: Tracker, run: Run, event: Event) -> None:
    match event:
        case Progress(step):
            names = ("loss", "lr", "grad_norm", "tokens_per_second")
            tracker.metrics(step, {f"train/{name}": getattr(event, name) for name in names})
        case Validated(step, scores):
            rows = run.plan.rows_before(step)
            shares = dict(zip(run.plan.codes, (rows / rows.sum()).tolist(), strict=True))
            tracker.metrics(step, _validation_metrics(scores, shares))
        case Saved(step, checkpoint):
            tracker.checkpoint(checkpoint, step)


def _validation_metrics(scores: dict[str, Score], shares: dict[str, float]) -> dict[str, float]:
    metrics = {f"valid_token_share/{_legal(code)}": share for code, share in shares.items()}
    for measure in ("loss", "accuracy", "unigram_loss"):
        metrics[f"valid/{measure}"] = mean_of(scores, measure)
        metrics |= {f"valid_{measure}/{_legal(code)}": getattr(score, measure) for code, score in scores.items()}
    return metrics


def _legal(code: str) -> str:
    """MLflow refuses names such as sr@latin, which becomes sr.x40.latin. Distinct codes stay distinct."""
    return re.sub(r"[^\w-]", lambda match: f".x{ord(match[0]):02x}.", code)
