import torch

from tests.corpus.helpers import here
from xlm_platform.train.checkpoint import MODEL, Checkpoint
from xlm_platform.train.events import Progress
from xlm_platform.train.run import Run, stored_run
from xlm_platform.train.setup import Setup
from xlm_platform.train.tensors import read_tensors
from xlm_platform.train.worker import work


def launch(job, tell=print, rank=0, ranks=1):
    """What `xlm train` does, without Ray or MLflow: the run, and its events, which are made as they are read."""
    setup = Setup.of(job)
    run = Run.planned(setup.job, setup.corpus(here), stored_run(setup.job), setup.origin)
    run.store("no-mlflow")
    return run, work(
        run,
        run.checkpoints.load_newest(Checkpoint.verified, tell),
        torch.device("cpu"),
        rank,
        ranks,
        quick=run.quick_measures(),
    )


def finished(job, tell=print):
    run, events = launch(job, tell)
    return run, list(events)


def losses(events):
    return {event.step: event.loss for event in events if isinstance(event, Progress)}


def final_weights(checkpoints):
    return read_tensors(checkpoints.listed()[-1], MODEL)
