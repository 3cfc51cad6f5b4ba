import itertools
from dataclasses import replace

import torch

from tests.corpus.helpers import here
from xlm_platform.launch.wire import Rank
from xlm_platform.models.checkpoint import MODEL, Checkpoints
from xlm_platform.models.tensors import read_tensors
from xlm_platform.stream.batches import Stream
from xlm_platform.train.events import Progress, Saved
from xlm_platform.train.planning.inputs import RunInputs
from xlm_platform.train.worker.main import work


def launch(job, tell=print, rank=0, ranks=1, interrupted=lambda: False, source=Stream.batches):
    """What `xlm train` does, without Ray or MLflow: the run, and its events, which are made as they are read."""
    run = RunInputs.of(job, has_tokens=Checkpoints.of(job.folder).any()).open_run(here)
    run.store("no-mlflow")
    resume, quick = run.checkpoints.resumable(tell), run.quick_measures()
    if rank == 0:
        run.checkpoints.clear_the_way(resume, tell)
    quick = replace(quick, last_measured=resume and resume.record.step)

    def events():
        for event in work(run, resume, Rank(torch.device("cpu"), rank, ranks, interrupted), source, quick):
            if isinstance(event, Saved) and rank == 0:
                run.prune(event.step)
            yield event

    return run, events()


def finished(job, tell=print):
    run, events = launch(job, tell)
    return run, list(events)


def losses(events):
    return {event.step: event.loss for event in events if isinstance(event, Progress)}


def final_weights(checkpoints):
    return read_tensors(checkpoints.listed()[-1], MODEL)


def after(steps):
    calls = itertools.count(1)
    return lambda: next(calls) == steps
