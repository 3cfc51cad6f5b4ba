"""How many workers a run gets, and what each of them holds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.settings.base import Cluster

Nodes = Collection[Mapping[str, float]]


@dataclass(frozen=True)
class Workers:
    count: int
    cpus: float
    gpu: bool

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": int(self.gpu)}

    def room_in(self, nodes: Nodes) -> int:
        """How many such workers the nodes could hold."""
        needed = {name: amount for name, amount in self.bundle.items() if amount}
        return sum(int(min(node.get(name, 0) / amount for name, amount in needed.items())) for node in nodes)


def _supply(wanted: Cluster, nodes: Nodes) -> tuple[bool, int]:
    """Whether to use GPUs, and how many GPUs, or else cores, there are."""
    gpu = wanted.device == "gpu" or (wanted.device == "auto" and Workers(1, 1, gpu=True).room_in(nodes) > 0)
    return gpu, Workers(1, 1, gpu).room_in(nodes)


def choose_workers(wanted: Cluster, nodes: Nodes, batch_size: int, can_grow: bool) -> Workers:
    """The most that the run may have: by default one for each GPU, or else one with all of the largest node's cores."""
    gpu, slots = _supply(wanted, nodes)
    least = wanted.least or 1
    most = wanted.most or (min(max(1, slots), batch_size) if gpu else 1)  # Each needs a row.
    if not can_grow:
        if gpu and least > slots:
            raise UserError(
                f"The job asks for {least} GPU workers and this machine has {slots} GPUs. "
                "Lower cluster.workers, or set cluster.device=cpu."
            )
        if not gpu and least > 4 * slots:
            raise UserError(
                f"The job asks for {least} workers and this machine has {slots} cores. Lower cluster.workers."
            )
        most = max(least, min(most, slots))
    if gpu:
        return Workers(most, 1, gpu=True)
    sizes = (Workers(most, cpus, gpu=False) for cpus in range(slots // most, 0, -1))
    crowded = Workers(most, 1 if can_grow else 0.25, gpu=False)  # More workers than cores share them.
    return next((workers for workers in sizes if workers.room_in(nodes) >= most), crowded)


@dataclass(frozen=True)
class Room:
    """How a cluster is shared between a search's trials."""

    trials: int  # At once.
    cpus: int  # For each worker.
    gpu: bool
    slots: int  # Workers in all.

    def workers(self, count: int) -> Workers:
        if count > self.slots:
            raise UserError(f"It needs {count} workers, and the cluster has room for {self.slots}.")
        return Workers(count, self.cpus, self.gpu)


def room_for_trials(wanted: Cluster, nodes: Nodes, counts: Sequence[int], trials: float) -> Room:
    """So many that all fit even if each is of the largest kind, and none can wait for another without end."""
    gpu, slots = _supply(wanted, nodes)
    cores = [int(node.get("CPU", 0)) for node in nodes]
    if not slots:
        raise UserError(
            f"The cluster has no {'GPU' if gpu else 'core'} for a trial. Add some, or change cluster.device."
        )
    largest = max((count for count in counts if count <= slots), default=1)
    at_once = int(min(trials, slots // largest))
    cpus = 1 if gpu else max(n for n in range(1, max(cores) + 1) if sum(own // n for own in cores) >= at_once * largest)
    return Room(at_once, cpus, gpu, slots)
