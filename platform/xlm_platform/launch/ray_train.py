"""How Ray Train is set up. Its TorchTrainer would load torch into every process that only directs the workers."""

import os
import uuid
from typing import Any

from ray.train import BackendConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from xlm_platform.launch.resources import Workers
from xlm_platform.launch.wire import Work

_WORKER_VARIABLES = {
    # Ray Train runs the loop on a thread, where glibc's extra arenas would give large tensors back to the system.
    "MALLOC_ARENA_MAX": "1",
}


def fit(work: Work[Any], workers: Workers, scratch: str, supervisor: Any) -> None:
    def on_each_rank() -> None:
        from xlm_platform.launch.rank import run_rank

        run_rank(work, workers, supervisor)

    # The watcher would end the workers at the drain's deadline, even in a save. `elastic.py` sees a drain by itself.
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"
    DataParallelTrainer(
        on_each_rank,
        backend_config=_NoProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=workers.count, use_gpu=workers.gpu, resources_per_worker=workers.bundle
        ),
        # A retry would call the work with the checkpoint that this attempt began on. `restarts.py` finds the newest.
        run_config=RunConfig(
            name=uuid.uuid4().hex,
            storage_path=scratch,
            worker_runtime_env={"env_vars": _WORKER_VARIABLES},
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        ),
    ).fit()


class _SharedDevices(Backend):
    share_cuda_visible_devices = True


class _NoProcessGroup(BackendConfig):
    """Ray's own process group has a store that listens on every interface, with no token. The ranks make ours."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices
