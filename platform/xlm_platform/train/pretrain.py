"""`xlm train` from the driver's side: prepare, plan, launch, and record what comes back."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from xlm_platform.console import note
from xlm_platform.corpus.summary import summarise
from xlm_platform.evaluate.quick import QuickMeasures
from xlm_platform.layout import PRETRAINING
from xlm_platform.runtime import Runtime
from xlm_platform.settings.pretraining import Job
from xlm_platform.tracking.tracker import Tracker
from xlm_platform.train.checkpoint import Checkpoint
from xlm_platform.train.display import shown
from xlm_platform.train.estimate import estimate, memory_bytes
from xlm_platform.train.events import Measured, Score, Scores, main_scores
from xlm_platform.train.logbook import log_corpus, log_event, parameters_of
from xlm_platform.train.run import Run, stored_run
from xlm_platform.train.setup import Setup
from xlm_platform.workplace import at_work, tracker_beside_ray

_MEASURES = "measures.json"


@dataclass(frozen=True)
class Measurements:
    history: list[Measured]


@dataclass(frozen=True)
class Trained:
    run: str
    step: int
    tokens_per_second: float
    mlflow_run_id: str
    valid: dict[str, Score]  # Of the main objective, for the run's model.
    objectives: Scores  # The same for every objective.
    measured: list[Measured]  # What the evaluate section asked for.
    model_step: int  # The last, or under early stopping the best.
    checkpoint: str
    best_checkpoint: str | None


def pretrain(job: Job) -> Trained:
    setup = Setup.of(job)  # First, so that a mistake leaves no empty run behind.
    job = setup.job
    with at_work(job, PRETRAINING) as (runtime, lease):
        stored = stored_run(job)
        run = replace(Run.planned(job, setup.corpus(runtime.map), stored, setup.origin), lease=lease)
        resume = run.checkpoints.resumable(note)
        quick = None if run.is_over(resume) else run.quick_measures()
        with tracker_beside_ray(job, stored.mlflow_run_id if stored else None, runtime, quick is not None) as tracker:
            run.store(tracker.run_id)
            tracker.parameters(parameters_of(run))
            if not stored:
                (run.folder / _MEASURES).remove()
            log_corpus(tracker, summarise(run.cache, run.corpus, setup.found.passed_over))
            if quick is None:
                _tell_why_it_is_over(run, resume)
            else:
                _train(run, resume, quick, runtime, tracker)
            tracker.flush()
            last, model = run.checkpoints.listed()[-1], run.checkpoints.chosen(note, verify=False)
            assert model is not None
            tracker.model(model.record.step, run.config.width, run.corpus.vocabulary.kind, partial(_export, model))
            runtime.close()  # While the tracker exports the model.
    best = run.checkpoints.best(last.record.step)
    return Trained(
        run=run.folder.name,
        step=last.record.step,
        tokens_per_second=last.record.tokens_per_second,
        mlflow_run_id=tracker.run_id,
        valid=main_scores(model.record.valid),
        objectives=model.record.valid,
        measured=_measured(run),
        model_step=model.record.step,
        checkpoint=last.folder.name,
        best_checkpoint=best.folder.name if best else None,
    )


def _tell_why_it_is_over(run: Run, last: Checkpoint | None) -> None:
    if run.watch(last).spent:
        note(f"{run.folder} has stopped early. Raise train.patience to go on, or set it to 0.")
    else:
        note(f"{run.folder} has done its {run.plan.end:,} steps. Raise train.steps to go on.")


def _train(run: Run, first: Checkpoint | None, quick: QuickMeasures, runtime: Runtime, tracker: Tracker) -> None:
    verified = [first]
    for warning in estimate(run).warnings:
        note(warning)
    runtime.start()
    # Ray reads its settings when it is imported.
    from xlm_platform.train.launch import Remaining, on_ray, pretraining

    def remaining() -> Remaining | None:
        run.check_lease()
        resume = verified.pop() if verified else run.checkpoints.resumable(note)
        if run.is_over(resume):
            return None
        return Remaining(resume and resume.record.step, pretraining(run, resume, quick))

    memory = partial(memory_bytes, run, gpu_bytes=None)
    events = on_ray(remaining, run.job.cluster, min(run.plan.batch_sizes), runtime, memory)
    with closing(events), closing(shown(events, run.plan)) as seen:
        for event in seen:
            log_event(tracker, run, event)
            if isinstance(event, Measured):
                earlier = [one for one in _measured(run) if (one.step, not one.before) < (event.step, not event.before)]
                (run.folder / _MEASURES).write_record(Measurements([*earlier, event]))


def _measured(run: Run) -> list[Measured]:
    stored = (run.folder / _MEASURES).read_record(Measurements)
    return stored.history if stored else []


def _export(checkpoint: Checkpoint, folder: Path) -> None:
    from xlm_platform.train.pretrained import export_model  # The driver needs torch for this alone.

    export_model(checkpoint.folder, folder)
