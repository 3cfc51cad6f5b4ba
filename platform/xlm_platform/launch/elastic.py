"""Find room for a run's workers on a cluster that others use too, and that grows and shrinks.

Placement groups ask the questions: only Ray knows what is free, and an autoscaler takes one that waits as demand.
"""

import functools
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from xlm_models.errors import UserError
from xlm_platform.launch.resources import Workers
from xlm_platform.output.console import note
from xlm_platform.runtime.nodes import is_growing, live_nodes

SECONDS_FOR_AN_AUTOSCALER = 20.0  # To react to new demand.
_SECONDS_TO_PLACE = 3
_SECONDS_BETWEEN_LOOKS = 2
_SECONDS_TO_GATHER = 120  # Nodes come one by one, and each change of workers costs a restart.


def placeable(most: Workers, least: int, patient: bool) -> Workers:
    """Wait for room for `least` workers, and return as many as there is room for then.

    Unless `patient`, refuse what the cluster neither has nor is about to get.
    """
    with _groups(most, 1, least) as [needed]:
        if not needed.wait(_SECONDS_TO_PLACE):
            _wait(needed, most, least, patient)
        with _groups(most, most.count - least) as spare:
            deadline = time.monotonic() + _SECONDS_TO_PLACE
            while _placed(spare) < len(spare) and time.monotonic() < deadline:
                time.sleep(0.2)
            return replace(most, count=least + _placed(spare))


def _wait(needed: PlacementGroup, workers: Workers, least: int, patient: bool) -> None:
    kind = "GPU" if workers.gpu else "CPU"
    note(f"Waiting for the cluster to have room for {least} {kind} {'worker' if least == 1 else 'workers'}")
    last_hope = time.monotonic()
    while not needed.wait(2):
        if patient:
            continue
        room = workers.room_in(live_nodes().values())
        if room >= least or is_growing():
            last_hope = time.monotonic()
        elif time.monotonic() - last_hope > SECONDS_FOR_AN_AUTOSCALER:
            raise UserError(
                f"The job needs {least} {kind} workers. The cluster can hold {room}, and no node is on its way. "
                "Add nodes, or change cluster.workers or cluster.device."
            )


class ClusterWatcher(ExitStack):
    """Watches for a node that leaves, and for room for the workers that a run lacks."""

    def __init__(self, workers: Workers, most: int) -> None:
        super().__init__()
        self.workers = workers
        self.most = most
        self.change = ""  # What it has seen, in words.
        self._looked_at = 0.0
        self._room_since = 0.0

    def sees_a_change(self, nodes: set[str]) -> bool:
        """Tell whether the workers on `nodes` should move. Ask only once they are placed, or this takes their room."""
        if time.monotonic() - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked_at = time.monotonic()
        if nodes - live_nodes().keys():
            self.change = "A node is leaving. Saving, to go on without it."
        elif self._sees_room():
            self.change = "There is room for more workers. Saving, to go on with them."
        if self.change:
            note(self.change)
        return bool(self.change)

    @functools.cached_property
    def _spare(self) -> list[PlacementGroup]:
        return self.enter_context(_groups(self.workers, self.most - self.workers.count))

    def _sees_room(self) -> bool:
        placed = _placed(self._spare)
        if not placed:
            return False
        self._room_since = self._room_since or time.monotonic()
        return placed == len(self._spare) or time.monotonic() - self._room_since > _SECONDS_TO_GATHER


@contextmanager
def _groups(workers: Workers, count: int, size: int = 1) -> Iterator[list[PlacementGroup]]:
    groups = [placement_group([workers.bundle] * size) for _ in range(count)]
    try:
        yield groups
    finally:
        for group in groups:
            remove_placement_group(group)


def _placed(groups: list[PlacementGroup]) -> int:
    return sum(placement_group_table(group)["state"] == "CREATED" for group in groups)
