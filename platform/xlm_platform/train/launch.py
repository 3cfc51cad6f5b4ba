"""Keep a run going on Ray Train: through dead workers, nodes that come and go, and up to a request to stop.

Ray Train could restart and resize a run itself, but it would not save first, nor give up on a mistake in the settings.
"""

import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import psutil

from xlm_models.errors import UserError
from xlm_platform.console import note
from xlm_platform.evaluate.quick import QuickMeasures
from xlm_platform.job import Cluster
from xlm_platform.nodes import live_nodes
from xlm_platform.runtime import Runtime
from xlm_platform.storage import patiently
from xlm_platform.train.checkpoint import Checkpoint
from xlm_platform.train.events import Event
from xlm_platform.train.placement import Lookout, placeable
from xlm_platform.train.resources import Workers, choose_workers
from xlm_platform.train.run import Run
from xlm_platform.train.supervisor import Work, WorkersLost, supervised

_SECONDS_BETWEEN_LOOKS = 2


def pretraining(run: Run, resume: Checkpoint | None, quick: QuickMeasures | None) -> Work:
    def work(device: Any, rank: int, ranks: int, interrupted: Callable[[], bool]) -> Iterator[Event]:
        from xlm_platform.stream.datasource import ray_batches  # Here, so that the driver never waits for them.
        from xlm_platform.train import worker

        return worker.work(run, resume, device, rank, ranks, ray_batches, quick, interrupted)

    return work


def on_ray(
    remaining: Callable[[], tuple[int, Work] | None],
    cluster: Cluster,
    rows: int,
    runtime: Runtime,
    memory: Callable[[int], int] = lambda _: 0,
    can_save: bool = True,
) -> Generator[Any, None, None]:
    """The events of all attempts. `remaining` gives how much is saved and the work from there, or None if it is done.

    `rows` are those of the smallest batch, and `memory` is what each of so many workers needs.
    """
    most, lost, failures, saved = None, None, 0, -1
    while left := patiently(remaining):
        failures = (failures if left[0] == saved else 0) + (lost is not None)
        if failures > cluster.restarts:
            raise RuntimeError(f"Training failed. The same command resumes it. Ray's log is {runtime.log}") from lost
        (saved, work), first, lost = left, most is None, None
        most = most or _most_workers(cluster, rows, runtime, memory)
        workers = most if runtime.embedded else placeable(most, cluster.least or 1, patient=not first)
        if not runtime.embedded:
            _check_newcomers(runtime, workers, first)
        try:
            with _Reasons(workers, most.count, runtime.embedded) as reasons:
                yield from supervised(work, workers, runtime, reasons if can_save else lambda _: False)
            if not reasons.found:
                return
        except WorkersLost as error:
            lost = error
            note(f"The workers were lost. Ray said: {error}")


def _check_newcomers(runtime: Runtime, workers: Workers, first: bool) -> None:
    """Once a run has begun, an unfit node does not end it: workers that fail there start again."""
    try:
        runtime.check_nodes([node for node, resources in live_nodes().items() if workers.room_in([resources])])
    except (UserError, OSError) as error:
        if first:
            raise
        note(str(error))


def _most_workers(cluster: Cluster, rows: int, runtime: Runtime, memory: Callable[[int], int]) -> Workers:
    def chosen() -> Workers:
        return choose_workers(cluster, live_nodes().values(), rows, can_grow=not runtime.embedded)

    if not (workers := chosen()).room_in(live_nodes().values()):
        placeable(workers, 1, patient=False)  # A cluster that starts empty shows only now whether it has GPUs.
        return chosen()
    needed, there = workers.count * memory(workers.count), psutil.virtual_memory().total
    if runtime.embedded and not workers.gpu and needed > there:
        raise UserError(
            f"The run needs about {needed / 2**30:,.0f} GiB of memory and this machine has {there / 2**30:,.0f}. "
            "Choose a smaller model.size, or lower cluster.workers or train.micro_batch."
        )
    return workers


class _Reasons(ExitStack):
    """Whether an attempt should save and end. If a signal was the reason, the block ends in KeyboardInterrupt."""

    def __init__(self, workers: Workers, most: int, embedded: bool) -> None:
        super().__init__()
        self.workers, self.most, self.embedded = workers, most, embedded
        self.lookout: Lookout | None = None
        self.signalled_at = self.looked_at = 0.0
        self.found = False

    def __call__(self, nodes: set[str]) -> bool:
        if self.lookout is None:  # Until now there was nothing to save.
            self.lookout = self.enter_context(Lookout.of(self.workers, self.most))
            for number in (
                (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
            ):
                if signal.getsignal(number) != signal.SIG_IGN:
                    self.callback(signal.signal, number, signal.signal(number, self._hear))
        if reason := self._reason(nodes, self.lookout):
            self.found = True
            note(reason)
        return self.found

    def _reason(self, nodes: set[str], lookout: Lookout) -> str | None:
        if self.signalled_at:
            return "Saving after this step, and then stopping. Ctrl-C now stops at once."
        if self.embedded or time.monotonic() - self.looked_at < _SECONDS_BETWEEN_LOOKS:
            return None
        self.looked_at = time.monotonic()
        if nodes - live_nodes().keys():
            return "A node is leaving. Saving, to go on without it."
        return "There is room for more workers. Saving, to go on with them." if lookout.sees_room() else None

    def _hear(self, number: int, _: object) -> None:
        # A wrapper such as `uv run` passes on a signal that we have had already.
        if self.signalled_at and number == signal.SIGINT and time.monotonic() - self.signalled_at > 1:
            raise KeyboardInterrupt
        self.signalled_at = self.signalled_at or time.monotonic()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if self.signalled_at and kind in (None, WorkersLost):
            note("Stopped. The same command goes on from the last checkpoint.")
            raise KeyboardInterrupt from None
