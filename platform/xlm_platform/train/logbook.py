"""What a run puts into MLflow, and under which names.

MLflow's UI makes a section of each prefix. So a measure's languages share one (`valid_loss/sw`), and the few
charts that most people want have `train/` and `valid/` to themselves.
"""

import re
from typing import Any

from xlm_platform.tracking import Tracker
from xlm_platform.train.events import Event, Progress, Saved, Score, Validated, mean_of
from xlm_platform.train.recipe import initialisation
from xlm_platform.train.run import Run


def parameters_of(run: Run) -> dict[str, Any]:
    """The job, with what the recipe decided in place of what the job left open."""
    first, config = run.plan.phases[0], run.config
    settings = {key: value for key, value in run.job.flat().items() if not key.startswith("tracking.")}
    decided = {
        "data.text": ", ".join(source.path for source in run.job.data.text),
        "data.languages": " ".join(run.corpus.languages),
        "data.digest": run.corpus.digest,
        "vocab.size": config.vocab_size,
        "model.parameters": config.parameters,
        "model.dropout": config.dropout,
        "model.init": initialisation(run.job),
        "model.local_attention": config.local_window if config.local_layers else 0,
        "train.optimizer": "adamw" if run.optimizer.muon_momentum is None else "muon",
        "train.lr": run.plan.peak_lr,
        "train.lr.schedule": dict(zip(first.lr.steps, first.lr.values, strict=True)),
        "train.mask_rate": run.job.train.mask_rate or first.mask_rate.at(0),
    }
    # A parameter cannot change, so each later phase adds its own.
    later = {f"train.steps.phase{number}": phase.end for number, phase in enumerate(run.plan.phases[1:], 2)}
    return {key: value for key, value in (settings | decided | later).items() if value is not None}


def log_event(tracker: Tracker, run: Run, event: Event) -> None:
    match event:
        case Progress(step):
            names = ("loss", "lr", "grad_norm", "tokens_per_second")
            tracker.metrics(step, {f"train/{name}": getattr(event, name) for name in names})
        case Validated(step, scores):
            rows = run.plan.rows_before(step)
            shares = dict(zip(run.plan.codes, (rows / rows.sum()).tolist(), strict=True))
            tracker.metrics(step, validation_metrics(scores, shares))
        case Saved(step, checkpoint):
            tracker.checkpoint(checkpoint, step)


def validation_metrics(scores: dict[str, Score], shares: dict[str, float]) -> dict[str, float]:
    measures = ("loss", "accuracy", "unigram_loss")
    metrics = {f"valid/{measure}": mean_of(scores, measure) for measure in measures}
    for measure in measures:
        metrics |= {f"valid_{measure}/{_legal(code)}": getattr(score, measure) for code, score in scores.items()}
    return metrics | {f"valid_token_share/{_legal(code)}": share for code, share in shares.items()}


def _legal(code: str) -> str:
    """MLflow refuses names such as sr@latin, which becomes sr.x40.latin. Distinct codes stay distinct."""
    return re.sub(r"[^\w-]", lambda match: f".x{ord(match[0]):02x}.", code)
