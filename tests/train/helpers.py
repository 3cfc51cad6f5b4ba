import torch

from tests.corpus.helpers import prepared
from xlm_platform.train.checkpoint import Checkpoint
from xlm_platform.train.events import Progress
from xlm_platform.train.run import Run, stored_run
from xlm_platform.train.tensors import MODEL, read_tensors
from xlm_platform.train.worker import work


def launch(job, tell=print, rank=0, ranks=1):
    """What `xlm train` does, without Ray or MLflow: the run, and its events, which are made as they are read."""
    run = Run.planned(job, prepared(job)[1], stored_run(job))
    run.store("no-mlflow")
    return run, work(run, run.checkpoints.load_newest(Checkpoint.verified, tell), torch.device("cpu"), rank, ranks)


def losses(events):
    return {event.step: event.loss for event in events if isinstance(event, Progress)}


def final_weights(checkpoints):
    return read_tensors(checkpoints.listed()[-1], MODEL)
