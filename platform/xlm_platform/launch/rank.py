"""Inside a Ray Train worker: its device, its process group, and the word to stop."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch
from ray.train import get_context
from ray.train.collective import broadcast_from_rank_zero
from torch import distributed

from xlm_models.errors import UserError
from xlm_platform.launch.failures import lasting_failure
from xlm_platform.launch.resources import Workers
from xlm_platform.launch.wire import Placed, Work

_COLLECTIVE_TIMEOUT = timedelta(hours=1)  # The other ranks wait while rank 0 takes measures.


def run_rank(work: Work, workers: Workers, supervisor: Any) -> None:
    """`put`s this rank's node, rank 0's events and any rank's lasting failure to the supervisor."""
    rank = get_context().get_world_rank()
    torch.set_num_threads(max(1, int(workers.cpus)))
    try:
        ray.get(supervisor.put.remote(Placed(ray.get_runtime_context().get_node_id())))
        with _plain_words(workers.gpu), _process_group(rank, workers.count, device := _device(workers.gpu)):
            interrupted = _Interrupted(supervisor.wait_for_interruption.remote() if rank == 0 else None)
            for event in work(device, rank, workers.count, interrupted):
                if rank == 0:
                    ray.get(supervisor.put.remote(event))
            interrupted.settle()
    except Exception as error:
        if failure := lasting_failure(error):
            ray.get(supervisor.put.remote(failure))
        raise


def _device(gpu: bool) -> torch.device:
    if not gpu:
        return torch.device("cpu")
    from ray.train.torch import get_device  # It takes seconds to import.

    torch.cuda.set_device(device := get_device())
    return device


class _Interrupted:
    """Turns true at the same step on every rank. Rank 0's word travels during a step, so nobody waits for it."""

    def __init__(self, request: "ray.ObjectRef[None] | None") -> None:
        self.request, self.word = request, torch.zeros(1)
        self.group = distributed.new_group(backend="gloo") if distributed.is_initialized() else None
        self.travelling: Any = None

    def __call__(self) -> bool:
        asked = self.request is not None and bool(ray.wait([self.request], timeout=0)[0])
        if self.group is None:
            return asked
        self.settle()
        if self.word.item():
            return True
        self.travelling = distributed.broadcast(self.word.fill_(asked), 0, self.group, async_op=True)
        return False

    def settle(self) -> None:
        if self.travelling:
            self.travelling.wait()


@contextmanager
def _plain_words(gpu: bool) -> Iterator[None]:
    """Failures that a setting mends, and that running again would only repeat."""
    if gpu and not torch.cuda.is_available():
        raise UserError("Ray found a GPU that torch cannot use. Mend torch or the driver, or set cluster.device=cpu.")
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU is out of memory. Lower train.micro_batch or model.size, "
            "or set train.activation_checkpointing=true."
        ) from None
    except torch._dynamo.exc.TorchDynamoException as error:
        raise UserError(
            f"torch.compile failed: {str(error).strip().splitlines()[0]} Set train.compile=false."
        ) from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise UserError("The machine is out of memory. Lower train.micro_batch or model.size.") from None
        raise


@contextmanager
def _process_group(rank: int, ranks: int, device: torch.device) -> Iterator[None]:
    """Its store listens only on the address that Ray uses, which is loopback for an embedded Ray."""
    if ranks == 1:
        yield
        return
    address, listener, host = None, None, ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(own.address == host for own in addresses):  # Gloo would go by the host's name, often 127.0.1.1.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if rank == 0:
        server = socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=ranks
        )
        address, listener = server.getsockname()[:2], server.detach()
    host, port = broadcast_from_rank_zero(address)
    store = distributed.TCPStore(host, port, ranks, rank == 0, _COLLECTIVE_TIMEOUT, master_listen_fd=listener)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=_COLLECTIVE_TIMEOUT)
    yield
    distributed.barrier()  # The store is rank 0's, and a rank that is saving may still need the others.
    distributed.destroy_process_group()
