"""Keep a run going on Ray Train: through dead workers, nodes that come and go, and up to a request to stop.

Ray Train could restart and resize a run itself, but it would not save first, nor give up on a mistake in the settings.
"""

from collections.abc import Callable, Generator
from typing import Any, Literal, NamedTuple

import psutil

from xlm_models.errors import UserError
from xlm_platform.launch.elastic import ClusterWatcher, placeable
from xlm_platform.launch.failures import GaveUp, WorkersLost
from xlm_platform.launch.resources import Workers, choose_workers
from xlm_platform.launch.supervisor import supervised
from xlm_platform.launch.wire import Work
from xlm_platform.output.console import note
from xlm_platform.runtime.nodes import live_nodes
from xlm_platform.runtime.session import Runtime
from xlm_platform.runtime.signals import StopRequest
from xlm_platform.settings.base import Cluster
from xlm_platform.storage.location import with_retries


class Remaining(NamedTuple):
    saved: object  # It changes whenever more is saved.
    work: Work


def on_ray(
    remaining: Callable[[], Remaining | None],
    cluster: Cluster,
    rows: int,
    runtime: Runtime,
    memory: Callable[[int], int] = lambda _: 0,
) -> Generator[Any, None, None]:
    """The events of all attempts, each of which begins with what `remaining` finds then.

    `rows` are those of the smallest batch, and `memory` is what each of so many workers needs.
    """
    most, left = _most_workers(cluster, rows, runtime, memory), with_retries(remaining)
    first, failures = True, 0
    while left:
        workers = most if runtime.embedded else _find_room(most, cluster, runtime, first)
        outcome, first = (yield from _attempt(left.work, workers, most.count, runtime)), False
        if outcome == "done":
            return
        lost = outcome if isinstance(outcome, WorkersLost) else None
        before, left = left.saved, with_retries(remaining)
        failures = (failures if left and left.saved == before else 0) + (lost is not None)
        if left and failures > cluster.restarts:
            raise GaveUp(
                f"Giving up: the workers were lost {failures} time{'s' * (failures > 1)} with nothing saved between, "
                f"and cluster.restarts is {cluster.restarts}. Ray said: {lost}\n"
                f"The same command resumes the run. Ray's log is {runtime.log}"
            )
        if left and lost:
            note(f"The workers were lost. Starting them again, try {failures} of {cluster.restarts}. Ray said: {lost}")


def _attempt(
    work: Work, workers: Workers, most: int, runtime: Runtime
) -> Generator[Any, None, Literal["done", "moving"] | WorkersLost]:
    with StopRequest() as stop, ClusterWatcher(workers, most) as lookout:

        def should_end(nodes: set[str]) -> bool:
            if not nodes:  # There is nothing to save yet.
                return False
            stop.listen()
            return stop.made() or (not runtime.embedded and lookout.sees_a_change(nodes))

        try:
            yield from supervised(work, workers, runtime, should_end)
        except WorkersLost as error:
            return error
        return "moving" if lookout.change else "done"


def _find_room(most: Workers, cluster: Cluster, runtime: Runtime, first: bool) -> Workers:
    """Once a run has begun, an unfit node does not end it: workers that fail there start again."""
    workers = placeable(most, cluster.least or 1, patient=not first)
    try:
        runtime.check_nodes([node for node, resources in live_nodes().items() if workers.room_in([resources])])
    except (UserError, OSError) as error:
        if first:
            raise
        note(str(error))
    return workers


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
