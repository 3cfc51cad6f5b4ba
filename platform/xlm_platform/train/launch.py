"""Run the workers under Ray Train, and bring rank 0's events back to this process."""

import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.queue import Queue
from torch import distributed

from xlm_models.errors import UserError
from xlm_platform.runtime import Runtime
from xlm_platform.stream.datasource import ray_batches
from xlm_platform.train.checkpoint import Checkpoint
from xlm_platform.train.events import Event
from xlm_platform.train.resources import Workers, choose_workers
from xlm_platform.train.run import Run
from xlm_platform.train.worker import work

_COLLECTIVE_TIMEOUT = timedelta(hours=1)  # The other ranks wait while rank 0 saves.


def train_on_ray(run: Run, resume: Checkpoint | None, runtime: Runtime) -> Iterator[Event]:
    runtime.start()
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    workers = choose_workers(run.job.cluster, nodes, run.job.train.batch_size, can_grow=not runtime.embedded)
    # `ray.train.report` is a barrier that is polled, and it ends in the controller. A queue costs the loop nothing.
    events = Queue(
        actor_options={"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
    )
    trainer = TorchTrainer(
        _rank_main,
        train_loop_config={"run": run, "resume": resume, "workers": workers, "events": events},
        torch_config=_NoProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=workers.count,
            use_gpu=workers.gpu,
            resources_per_worker={"CPU": workers.cpus, "GPU": int(workers.gpu)},
        ),
        # Under a new name each time, because Ray Train would resume its own state whatever had changed.
        run_config=RunConfig(name=f"train-{os.urandom(4).hex()}", storage_path=runtime.scratch),
    )
    finished = _in_background(trainer.fit)
    finished.add_done_callback(lambda _: events.put(None))
    while (event := events.get()) is not None:
        if isinstance(event, UserError):
            raise event
        yield event
    if error := finished.exception():
        raise RuntimeError(f"Training failed. The same command resumes it. Ray's log is {runtime.log}") from error


def _in_background(function: Any) -> Future[Any]:
    """On a daemon thread, which an interrupted command need not wait for."""
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def _rank_main(config: dict[str, Any]) -> None:
    context, device, events = ray.train.get_context(), get_device(), config["events"]
    rank, ranks = context.get_world_rank(), context.get_world_size()
    workers: Workers = config["workers"]
    torch.set_num_threads(max(1, int(workers.cpus)))
    try:
        with _process_group(rank, ranks, device):
            for event in work(config["run"], config["resume"], device, rank, ranks, ray_batches):
                if rank == 0:
                    events.put(event)
    except UserError as error:
        events.put(error)
        raise


class _SharedDevices(Backend):
    share_cuda_visible_devices = True


class _NoProcessGroup(TorchConfig):
    """Ray's own process group has a store that listens on every interface, with no token. We make ours instead."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


@contextmanager
def _process_group(rank: int, ranks: int, device: torch.device) -> Iterator[None]:
    """Its store listens only on the address that Ray uses, which is loopback for an embedded Ray."""
    if ranks == 1:
        yield
        return
    address, listener = None, None
    if rank == 0:
        host = ray.util.get_node_ip_address()
        server = socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=ranks
        )
        address, listener = server.getsockname()[:2], server.detach()
    host, port = broadcast_from_rank_zero(address)
    store = distributed.TCPStore(host, port, ranks, rank == 0, _COLLECTIVE_TIMEOUT, master_listen_fd=listener)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=_COLLECTIVE_TIMEOUT)
    yield
    distributed.destroy_process_group()
