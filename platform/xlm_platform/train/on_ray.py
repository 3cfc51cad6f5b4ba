"""Pretraining as work for Ray Train's workers."""

from collections.abc import Iterator

from xlm_platform.evaluate.during_training import QuickMeasures
from xlm_platform.launch.wire import Rank, Work
from xlm_platform.models.checkpoint import Checkpoint
from xlm_platform.train.events import Event
from xlm_platform.train.planning.run import Run


def pretraining(run: Run, resume: Checkpoint | None, quick: QuickMeasures | None) -> Work[Event]:
    def work(rank: Rank) -> Iterator[Event]:
        from xlm_platform.stream.datasource import ray_batches  # Here, so that the launcher never waits for them.
        from xlm_platform.train.worker import main

        return main.work(run, resume, rank, ray_batches, quick)

    return work
