"""One trial: train at a point for the search's budget, and score it. It never raises; a fault is its result."""

import itertools
import math
import statistics
import time
import traceback
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from xlm_models.errors import UserError
from xlm_platform.evaluate.quick import QuickMeasures
from xlm_platform.evaluate.task_data import load_dataset
from xlm_platform.finetune import worker as finetuning
from xlm_platform.finetune.results import Outcome, table_of, trials_of
from xlm_platform.jobfile import load, load_job
from xlm_platform.search.records import EIGHTHS, RUNGS, Trial, Trials, falls_behind
from xlm_platform.search.setting import Setting, cost, planned
from xlm_platform.search.space import job_at
from xlm_platform.task_job import FinetuneJob
from xlm_platform.train.checkpoint import Checkpoint
from xlm_platform.train.estimate import estimate
from xlm_platform.train.events import Event, Measured, Progress, Saved, Validated, main_scores
from xlm_platform.train.run import Run

_CALIBRATION_STEPS = 12
Train = Callable[[Run, Checkpoint | None, QuickMeasures | None], Generator[Event, None, None]]
Report = Callable[[int, dict[str, float]], None]


def run_trial(
    setting: Setting, trials: Trials, trial: Trial, train: Train, report: Report, device: torch.device
) -> Trial:
    trial = trials.get(trial)
    start = time.monotonic() - trial.seconds

    def store(own: Trial) -> Trial:
        return trials.put(replace(own, seconds=time.monotonic() - start))

    try:
        return store(_train_and_score(setting, trials, store, trial, train, report, device))
    except UserError as error:
        return store(replace(trials.get(trial), status="failed", score=None, reason=str(error)))
    except Exception as error:  # It may be the cluster's fault, so the trial stays open for the next launch.
        traceback.print_exc()
        return store(replace(trials.get(trial), reason=f"{type(error).__name__}: {error}"))


def _train_and_score(
    setting: Setting,
    trials: Trials,
    store: Callable[[Trial], Trial],
    trial: Trial,
    train: Train,
    report: Report,
    device: torch.device,
) -> Trial:
    scoring, steps = setting.scoring, trial.planned_steps or _steps(setting, trial, train)
    run = replace(_run(setting, trial, steps), lease=trials.lease)
    every, plan = run.job.train.valid_every, estimate(run)
    rungs = {rung * every: rung for rung in RUNGS if setting.job.search.asha and rung * every < steps}
    trial = store(replace(trial, planned_steps=steps, parameters=plan.parameters, reason=None))
    resume = run.checkpoints.resumable(print)
    if resume and resume.record.step == steps and not setting.task:  # Killed before its score was stored.
        run.checkpoints.root.remove()
        resume = None
    quick = replace(setting.quick, layer=run.job.evaluate.layer, steps=frozenset({*rungs, steps}))

    def scored(step: int, scores: dict[str, float]) -> Trial:
        if missing := [code for code in scoring.languages if not math.isfinite(scores.get(code, math.nan))]:
            raise UserError(f"At step {step:,} its {scoring.name} in {missing[0]} is not a number.")
        summary = scoring.summary(scores)
        report(step, {f"score/{name}": value for name, value in summary.items()})
        languages = {code: scores[code] for code in scoring.languages}
        return replace(
            trial,
            score=summary["all"],
            summary=summary,
            languages=languages,
            steps=step,
            flops=plan.flops * step / steps,
        )

    with closing(train(run, resume, quick)) as events:
        for event in events:
            if isinstance(event, Progress):
                report(event.step, {"train/loss": event.loss, "train/tokens_per_second": event.tokens_per_second})
            if isinstance(event, Saved):
                store(trial)  # For its seconds.
                run.prune(event.step)
            if (found := _scores_in(event, scoring.name)) and found[0] in (*rungs, steps):
                trial = scored(*found)
                if rung := rungs.get(found[0]):
                    trial = store(replace(trial, rungs=trial.rungs | {rung: trial.summary["all"]}))
                    if falls_behind(trial, rung, trials.all(), scoring.sign):
                        return replace(trial, status="stopped", reason=f"Not in the best third at step {found[0]:,}.")
    if setting.task:
        trial = scored(steps, _fine_tuned(setting.task, run, device))
    if trial.steps != steps:
        raise UserError(f"It ended with no {scoring.name}, which its objectives cannot give.")
    return replace(trial, status="finished")


def _run(setting: Setting, trial: Trial, steps: int | None = None, folder: str = "", **train: int) -> Run:
    """Its folder lies in the search's. It is validated only where it is scored, and never stops early by itself."""
    search, job = setting.job.search, job_at(setting.job, trial.params)
    steps = steps or job.train.steps
    train |= {"steps": steps, "seed": job.train.seed + trial.seed, "patience": 0, "keep_checkpoints": 1}
    train |= {"valid_every": max(1, steps // EIGHTHS) if search.asha else steps}
    train |= {} if search.score == "loss" else {"valid_tokens": job.train.seq_len}
    job = load_job(job, [*(f"train.{key}={value}" for key, value in train.items()), "evaluate.every="])
    run = planned(job, setting.corpus_at(trial.params))
    return replace(run, job=run.job.model_copy(update={"name": f"{job.name}/trials/{trial.name}{folder}"}))


def _steps(setting: Setting, trial: Trial, train: Train) -> int:
    run, search = _run(setting, trial), setting.job.search
    budget = (
        search.trial_seconds * _tokens_per_second(setting, trial, train) if search.trial_seconds else setting.budget
    )
    return run.plan.end if budget is None else max(1, round(run.plan.end * budget / cost(run, search.equal)))


def _tokens_per_second(setting: Setting, trial: Trial, train: Train) -> float:
    run = _run(setting, trial, folder="/calibration", log_every=1)
    with closing(train(run, None, None)) as events:
        rates = (event.tokens_per_second for event in events if isinstance(event, Progress))
        median = statistics.median(itertools.islice(rates, _CALIBRATION_STEPS))
    run.folder.remove()
    return median


def _scores_in(event: Event, name: str) -> tuple[int, dict[str, float]] | None:
    if isinstance(event, Measured) and name in event.measures:
        return event.step, event.measures[name]
    if isinstance(event, Validated) and name == "loss":
        return event.step, {code: score.loss for code, score in main_scores(event.scores).items()}
    return None


def _fine_tuned(task: FinetuneJob, run: Run, device: torch.device) -> dict[str, float]:
    settings: dict[str, Any] = task.model_dump(exclude_unset=True) | {"storage": run.folder.name, "name": "task"}
    job = load(FinetuneJob, settings | {"model": settings["model"] | {"from": run.folder.name}})
    dataset = load_dataset(job.task)
    events = finetuning.work(job, dataset, trials_of(job, dataset), device)
    table = table_of([event for event in events if isinstance(event, Outcome)], dataset)
    return {code: own[dataset.metric] or 0.0 for code, own in table.languages.items()}
