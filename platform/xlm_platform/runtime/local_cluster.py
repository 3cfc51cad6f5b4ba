"""A Ray cluster of several nodes and an MLflow server on this machine, for trying what a real cluster will do."""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from xlm_models.errors import UserError
from xlm_platform.network.uris import SQLITE, url_escaped
from xlm_platform.runtime.embedded import close_to_the_outside, environment, scratch_folder, starting_ray
from xlm_platform.runtime.processes import kill_all, with_descendants
from xlm_platform.tracking.ui import is_listening, mlflow_server


@dataclass
class LocalCluster:
    """Its head has no cores, as on a real one."""

    folder: Path
    cpus: int
    port: int
    mlflow_port: int
    ray: Any
    variables: dict[str, str]  # The nodes' own.
    mlflow: ExitStack

    @property
    def exports(self) -> dict[str, str]:
        """What a shell needs, to use it."""
        return {
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.port}",
            "RAY_AUTH_TOKEN_PATH": str(self.folder / "token"),
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{self.mlflow_port}",
        }

    def start_mlflow(self) -> None:
        artifacts = ["--artifacts-destination", str(self.folder / "mlflow-artifacts")]
        database = f"{SQLITE}{url_escaped(str(self.folder))}/mlflow.db"
        self.mlflow.enter_context(mlflow_server(database, self.mlflow_port, artifacts))

    def add_node(self, **settings: Any) -> Any:
        """With a folder of its own, or it would unpack a job's files over those that another node is using."""
        own = {"num_cpus": self.cpus, "temp_dir": f"{self.variables['RAY_TMPDIR']}/{uuid.uuid4().hex[:3]}"}
        with environment(self.variables), starting_ray(self.variables["RAY_TMPDIR"]):
            return self.ray.add_node(node_ip_address="127.0.0.1", **own | settings)


@contextmanager
def local_cluster(folder: Path, nodes: int = 2, port: int = 8265, mlflow_port: int = 5000) -> Iterator[LocalCluster]:
    """All of it listens on loopback alone, and Ray wants the token that is written into `folder`."""
    if taken := [own for own in (port, mlflow_port) if is_listening(own)]:
        raise UserError(f"Port {taken[0]} is in use. Choose others with --port and --mlflow-port.")
    (folder := folder.absolute()).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        token = close_to_the_outside(stack, scratch := stack.enter_context(scratch_folder()))
        (folder / "token").unlink(missing_ok=True)
        (folder / "token").touch(0o600)
        (folder / "token").write_text(token)
        from ray.cluster_utils import Cluster

        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        # Without a folder of its own it would be the cluster that RAY_ADDRESS=auto finds, also once it is gone.
        variables = {"RAY_TMPDIR": scratch, "PATH": path, "RAY_USAGE_STATS_ENABLED": "0"}
        cpus = max(1, (os.cpu_count() or 1) // nodes)
        cluster = LocalCluster(folder, cpus, port, mlflow_port, Cluster(), variables, stack.enter_context(ExitStack()))
        variables["MLFLOW_TRACKING_URI"] = cluster.exports["MLFLOW_TRACKING_URI"]
        stack.callback(_shut_down, cluster)
        dashboard = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
        cluster.add_node(num_cpus=0, num_gpus=0, temp_dir=f"{scratch}/ray", **dashboard)
        for _ in range(nodes):
            cluster.add_node()
        cluster.start_mlflow()
        yield cluster


def processes_of(node: Any) -> list[psutil.Process]:
    daemons = [one.process for own in node.all_processes.values() for one in own if one.process.poll() is None]
    return [process for daemon in daemons for process in with_descendants(psutil.Process(daemon.pid))]


def _shut_down(cluster: LocalCluster) -> None:
    kill_all([process for node in cluster.ray.list_all_nodes() for process in processes_of(node)])
    with environment(cluster.variables):
        cluster.ray.shutdown()
