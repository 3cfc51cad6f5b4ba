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
