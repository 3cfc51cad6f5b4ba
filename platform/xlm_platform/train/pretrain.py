"""`xlm train` from the driver's side: prepare, plan, launch, and record what comes back."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from xlm_platform.console import note
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.prepare import prepare_corpus
from xlm_platform.corpus.sources import find_files
from xlm_platform.job import Job
from xlm_platform.runtime import Runtime
from xlm_platform.storage import Location
from xlm_platform.tracking import Tracker, tracking_uri
from xlm_platform.train.checkpoint import Checkpoint
from xlm_platform.train.display import shown
from xlm_platform.train.events import Score
from xlm_platform.train.logbook import log_event, parameters_of
from xlm_platform.train.run import Run, exclusively, run_folder, stored_run


@dataclass(frozen=True)
class Trained:
    run: str
    step: int
    tokens_per_second: float
    mlflow_run_id: str
    valid: dict[str, Score]
    checkpoint: str
    best_checkpoint: str | None


def pretrain(job: Job) -> Trained:
    storage = Location.of(job.storage)
    uri = tracking_uri(storage, job.tracking.uri)
    find_files(job.data.text, job.data.languages)  # A wrong path should leave no empty run behind.
    with exclusively(run_folder(job)), Runtime(storage) as runtime:
        stored = stored_run(job)
        run = Run.planned(job, prepare_corpus(job.data, job.vocab, Cache.under(storage), runtime.map), stored)
        newest = run.checkpoints.load_newest(Checkpoint.verified, note)
        with Tracker(
            uri, storage, job.tracking.experiment, job.name, stored.mlflow_run_id if stored else None
        ) as tracker:
            run.store(tracker.run_id)
            tracker.parameters(parameters_of(run))
            if newest and newest.record.step == run.plan.end:
                note(f"{run.folder} has done its {run.plan.end:,} steps. Raise train.steps to go on.")
            else:
                runtime.start()
                from xlm_platform.train.launch import train_on_ray  # Ray reads its settings when it is imported.

                with closing(train_on_ray(run, newest, runtime)) as events, closing(shown(events, run.plan)) as seen:
                    for event in seen:
                        log_event(tracker, run, event)
            last = run.checkpoints.listed()[-1]
            tracker.model(last.record.step, run.config.width, partial(_export, last))
    best = run.checkpoints.best(last.record.step)
    record = last.record
    return Trained(
        run.folder.name,
        record.step,
        record.tokens_per_second,
        tracker.run_id,
        record.valid,
        last.folder.name,
        best.folder.name if best else None,
    )


def _export(checkpoint: Checkpoint, folder: Path) -> None:
    from xlm_platform.train.pretrained import export_model  # The driver needs torch for this alone.

    export_model(checkpoint.folder, folder)
