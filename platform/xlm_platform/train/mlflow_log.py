"""What a run puts into MLflow, and under which names.

MLflow's UI makes a section of each prefix. So a measure's languages share one (`valid_loss/sw`), and the few
charts that most people want have `train/` and `valid/` to themselves.
"""

import statistics
from dataclasses import asdict
from typing import Any

from xlm_platform.corpus.summary import Prepared, plot
from xlm_platform.corpus.temperature import normalised
from xlm_platform.scores.validation import Scores, mean_of
from xlm_platform.settings.roles import Role
from xlm_platform.tracking.tracker import Tracker, job_parameters
from xlm_platform.train.events import Event, Measured, Progress, Saved, Validated
from xlm_platform.train.planning.recipe import initialisation
from xlm_platform.train.planning.run import Run


def parameters_of(run: Run) -> dict[str, Any]:
    """Return the job's settings, with what the recipe decided in place of what the job left open."""
    first = run.plan.phases[0]
    config = run.config
    data = run.job.data
    settings = job_parameters(run.job)
    for key in data.keys_with(Role.PATH):
        settings[f"data.{key}"] = ", ".join(files.path for files in data.value_of(key))
    decided = {
        "data.languages": " ".join(run.corpus.languages),
        "data.digest": run.corpus.digest,
        "vocab.kind": run.corpus.vocabulary.kind,
        "model.from": run.weights,
        "vocab.size": config.vocab_size,
        "model.parameters": config.parameters,
        "model.dropout": config.dropout,
        "model.init": None if run.job.model.origin else initialisation(run.job),
        "model.local_attention": config.local_window if config.local_layers else 0,
        "train.optimizer": "adamw" if run.optimizer.muon_momentum is None else "muon",
        "train.lr": run.plan.peak_lr,
        "train.lr.schedule": dict(zip(first.lr.steps, first.lr.values, strict=True)),
        "train.mask_rate": run.job.train.mask_rate or first.mask_rate.at(0),
    }
    # A parameter cannot change, so each later phase adds its own.
    later = {f"train.steps.phase{number}": phase.end for number, phase in enumerate(run.plan.phases[1:], 2)}
    return {key: value for key, value in (settings | decided | later).items() if value not in (None, "", {})}


def log_corpus(tracker: Tracker, prepared: Prepared) -> None:
    tracker.json("corpus", "prepared.json", asdict(prepared))
    tracker.files("corpus", lambda folder: plot(prepared, folder / "languages.png"))


def log_event(tracker: Tracker, run: Run, event: Event) -> None:
    match event:
        case Progress(step):
            names = ("loss", "lr", "grad_norm", "tokens_per_second")
            metrics = {f"train/{name}": getattr(event, name) for name in names}
            if len(run.plan.objectives) > 1:
                metrics |= {f"train/loss_{objective}": loss for objective, loss in event.losses.items()}
            tracker.metrics(step, metrics | event.speed)
        case Validated(step, scores):
            means, by_language = validation_metrics(scores, normalised(run.plan.tokens_before(step)))
            tracker.metrics(step, means)
            tracker.metrics_by_language(step, "validation", by_language, run.job.train.watch or ())
        case Measured(step, measures, before):
            titled = {f"{name}_before" if before else name: scores for name, scores in measures.items()}
            means = {f"evaluate/{title}": statistics.fmean(by_code.values()) for title, by_code in titled.items()}
            tracker.metrics(step, means)
            tracker.metrics_by_language(step, "before" if before else "measures", titled, run.job.train.watch or ())
        case Saved(step, checkpoint):
            tracker.checkpoint(checkpoint, step)


def validation_metrics(
    scores: Scores, shares: dict[str, float]
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Return the means, and each metric by language or pair.

    The main objective's measures go by their own names, and the others' have the objective in front.
    """
    means = {}
    by_language = {"valid_token_share": shares}
    for index, (objective, of_objective) in enumerate(scores.items()):
        for measure in ("loss", "accuracy", "unigram_loss"):
            title = f"{objective}_{measure}" if index else measure
            means[f"valid/{title}"] = mean_of(of_objective, measure)
            by_language[f"valid_{title}"] = {name: getattr(score, measure) for name, score in of_objective.items()}
    return means, by_language
