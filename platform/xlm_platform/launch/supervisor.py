"""One Ray Train run, and its events, brought back to this process."""

import os
import queue
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

import psutil
import ray

from xlm_models.errors import UserError
from xlm_platform.launch.failures import WorkerBug, WorkersLost
from xlm_platform.launch.resources import Workers
from xlm_platform.launch.wire import Placed, Work
from xlm_platform.runtime.processes import is_alive
from xlm_platform.runtime.session import Runtime

_SECONDS_TO_END = 60


def supervised(
    work: Work, workers: Workers, runtime: Runtime, should_end: Callable[[set[str]], bool]
) -> Generator[Any, None, None]:
    """Rank 0's events. The workers stop at once when this generator is closed.

    `should_end` is asked twice a second, with their nodes once all are placed. If it says so, they save and end.
    """
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    actor = ray.remote(Supervisor).options(num_cpus=0, max_concurrency=8, label_selector=here)
    supervisor: Any = actor.remote(_identity(os.getpid()))
    finished, coming = supervisor.fit.remote(work, workers, runtime.scratch), supervisor.get.remote()
    nodes, ending = list[str](), False
    try:
        while True:
            if not ending and (ending := should_end(set(nodes) if len(nodes) == workers.count else set())):
                supervisor.interrupt.remote()
            if not ray.wait([coming], timeout=0.5)[0]:
                continue
            if (event := ray.get(coming)) is None:
                break
            coming = supervisor.get.remote()
            if isinstance(event, UserError | WorkerBug):
                raise event
            if isinstance(event, Placed):
                nodes.append(event.node)
            else:
                yield event
        ray.get(finished)
    except ray.exceptions.RayError as error:
        lines = [line for line in str(getattr(error, "cause", error)).splitlines() if line.strip()]
        raise WorkersLost(lines[-1].strip()[:300]) from error
    finally:
        if not runtime.embedded:  # Only a run that ends by itself gives its placement group back to a Ray that stays.
            supervisor.cancel.remote()
            ray.wait([finished], timeout=_SECONDS_TO_END)
        ray.kill(supervisor)


def _identity(pid: int) -> tuple[int, float] | None:
    """What tells a living process from any other."""
    with suppress(psutil.NoSuchProcess):
        if is_alive(process := psutil.Process(pid)):
            return pid, process.create_time()
    return None


class Supervisor:
    """An actor that owns the Ray Train run, so that ending it ends the run, and passes rank 0's events on.

    `ray.train.report` would not do for those: it is a barrier that is polled, and it ends in Ray's controller.
    """

    def __init__(self, driver: tuple[int, float]) -> None:
        self.driver = driver if _identity(driver[0]) == driver else None  # Another container's is out of sight.
        self.cancelled, self.interruption = False, threading.Event()
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def fit(self, work: Work, workers: Workers, scratch: str) -> None:
        try:
            from xlm_platform.launch.ray_train import fit  # Here, so that the driver never waits for these imports.

            fit(work, workers, scratch, ray.get_runtime_context().current_actor)
        finally:
            self.events.put(None)

    def interrupt(self) -> None:
        self.interruption.set()

    def wait_for_interruption(self) -> None:
        self.interruption.wait()

    def cancel(self) -> None:
        self.cancelled = True
        self.interrupt()

    def put(self, event: Any) -> None:
        # Workers outlive a killed driver by seconds, and must not save into a run whose lock is free again.
        if self.cancelled or (self.driver and _identity(self.driver[0]) != self.driver):
            raise RuntimeError("Whoever started this run has left it.")
        self.events.put(event)

    def get(self) -> Any:
        return self.events.get()
