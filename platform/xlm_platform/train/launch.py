"""Start a run on Ray Train, and bring its events back to this process."""

import os
import queue
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

import psutil
import ray

from xlm_models.errors import UserError
from xlm_platform.evaluate.quick import QuickMeasures
from xlm_platform.job import Cluster
from xlm_platform.runtime import Runtime
from xlm_platform.train.checkpoint import Checkpoint
from xlm_platform.train.estimate import memory_bytes
from xlm_platform.train.events import Event
from xlm_platform.train.resources import Workers, choose_workers
from xlm_platform.train.run import Run

_SECONDS_TO_END = 60
Work = Callable[[Any, int, int], Iterator[Any]]  # From a device, a rank and their number, to events.


def pretraining(run: Run, resume: Checkpoint | None, quick: QuickMeasures | None) -> Work:
    def work(device: Any, rank: int, ranks: int) -> Iterator[Event]:
        from xlm_platform.stream.datasource import ray_batches  # Here, so that the driver never waits for them.
        from xlm_platform.train import worker

        return worker.work(run, resume, device, rank, ranks, ray_batches, quick)

    return work


def train_on_ray(
    run: Run, resume: Checkpoint | None, quick: QuickMeasures, runtime: Runtime
) -> Generator[Event, None, None]:
    rows = min(run.plan.batch_sizes)
    return on_ray(
        pretraining(run, resume, quick), run.job.cluster, rows, runtime, lambda ranks: memory_bytes(run, ranks, None)
    )


def on_ray(
    work: Work, cluster: Cluster, rows: int, runtime: Runtime, memory: Callable[[int], int] = lambda _: 0
) -> Generator[Any, None, None]:
    """On the workers that the job and the cluster allow. `memory` is what each of so many needs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    workers = choose_workers(cluster, nodes, rows, can_grow=not runtime.embedded)
    if runtime.embedded and not workers.gpu:
        _check_memory(workers.count * memory(workers.count))
    return supervised(work, workers, runtime)


def supervised(work: Work, workers: Workers, runtime: Runtime) -> Generator[Any, None, None]:
    """Rank 0's events. The workers stop when this generator is closed."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    actor = ray.remote(Supervisor).options(num_cpus=0, max_concurrency=4, label_selector=here)
    supervisor: Any = actor.remote(_identity(os.getpid()))
    finished = supervisor.fit.remote(work, workers, runtime.scratch)
    try:
        while (event := ray.get(supervisor.get.remote())) is not None:
            if isinstance(event, UserError):
                raise event
            yield event
        ray.get(finished)
    except ray.exceptions.RayError as error:
        raise RuntimeError(f"Training failed. The same command resumes it. Ray's log is {runtime.log}") from error
    finally:
        if not runtime.embedded:  # Only a run that ends by itself gives its placement group back to a Ray that stays.
            supervisor.cancel.remote()
            ray.wait([finished], timeout=_SECONDS_TO_END)
        ray.kill(supervisor)


def _check_memory(needed: int) -> None:
    if needed > (there := psutil.virtual_memory().total):
        raise UserError(
            f"The run needs about {needed / 2**30:,.0f} GiB of memory and this machine has {there / 2**30:,.0f}. "
            "Choose a smaller model.size, or lower cluster.workers or train.micro_batch."
        )


def _identity(pid: int) -> tuple[int, float] | None:
    """What tells a living process from any other."""
    with suppress(psutil.NoSuchProcess):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return pid, process.create_time()
    return None


class Supervisor:
    """An actor that owns the Ray Train run, so that ending it ends the run, and passes rank 0's events on.

    `ray.train.report` would not do for those: it is a barrier that is polled, and it ends in Ray's controller.
    """

    def __init__(self, driver: tuple[int, float]) -> None:
        self.driver = driver if _identity(driver[0]) == driver else None  # Another container's is out of sight.
        self.cancelled = False
        self.events: queue.SimpleQueue[Event | UserError | None] = queue.SimpleQueue()

    def fit(self, work: Work, workers: Workers, scratch: str) -> None:
        try:
            from xlm_platform.train.ranks import fit  # Here, so that the driver never waits for these imports.

            fit(work, workers, scratch, ray.get_runtime_context().current_actor)
        finally:
            self.events.put(None)

    def cancel(self) -> None:
        self.cancelled = True

    def put(self, event: Event | UserError | None) -> None:
        # Workers outlive a killed driver by seconds, and must not save into a run whose lock is free again.
        if self.cancelled or (self.driver and _identity(self.driver[0]) != self.driver):
            raise RuntimeError("Whoever started this run has left it.")
        self.events.put(event)

    def get(self) -> Event | UserError | None:
        return self.events.get()
