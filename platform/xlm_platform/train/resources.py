"""How many workers a run gets, and what each of them holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.console import note
from xlm_platform.job import Cluster


@dataclass(frozen=True)
class Workers:
    count: int
    cpus: float
    gpu: bool


def choose_workers(wanted: Cluster, nodes: Sequence[Mapping[str, float]], batch_size: int, can_grow: bool) -> Workers:
    """By default one worker for each GPU, or else one that has all the cores of the largest node."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    cores = [int(node.get("CPU", 0)) for node in nodes]
    if wanted.device == "gpu" or (wanted.device == "auto" and gpus):
        count = wanted.workers or min(max(1, gpus), batch_size)  # Each needs a row.
        if count > gpus and not can_grow:
            raise UserError(
                f"The job asks for {count} GPU workers and this machine has {gpus} GPUs. "
                "Lower cluster.workers, or set cluster.device=cpu."
            )
        if count > gpus:
            note(f"Waiting for the cluster to grow from {gpus} GPUs to {count}.")
        return Workers(count, 1, gpu=True)
    count = wanted.workers or 1
    for cpus in range(max(cores), 0, -1):
        if sum(own // cpus for own in cores) >= count:
            return Workers(count, cpus, gpu=False)
    if can_grow:
        note(f"Waiting for the cluster to grow from {sum(cores)} cores to {count}.")
        return Workers(count, 1, gpu=False)
    if count > 4 * sum(cores):
        raise UserError(
            f"The job asks for {count} workers and this machine has {sum(cores)} cores. Lower cluster.workers."
        )
    return Workers(count, 0.25, gpu=False)  # More workers than cores share them.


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


def room_for_trials(
    wanted: Cluster, nodes: Sequence[Mapping[str, float]], counts: Sequence[int], trials: float
) -> Room:
    """So many that all fit even if each is of the largest kind, and none can wait for another without end."""
    gpus = sum(int(min(node.get("GPU", 0), node.get("CPU", 0))) for node in nodes)
    cores = [int(node.get("CPU", 0)) for node in nodes]
    gpu = wanted.device == "gpu" or (wanted.device == "auto" and gpus > 0)
    if not (slots := gpus if gpu else sum(cores)):
        raise UserError(
            f"The cluster has no {'GPU' if gpu else 'core'} for a trial. Add some, or change cluster.device."
        )
    largest = max((count for count in counts if count <= slots), default=1)
    at_once = int(min(trials, slots // largest))
    cpus = 1 if gpu else max(n for n in range(1, max(cores) + 1) if sum(own // n for own in cores) >= at_once * largest)
    return Room(at_once, cpus, gpu, slots)
