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
from xlm_platform.runtime.embedded import environment, restrict_to_loopback, scratch_folder, starting_ray
from xlm_platform.runtime.processes import kill_all, process_trees
from xlm_platform.storage.layout import ARTIFACTS, DATABASE
from xlm_platform.tracking.ui import is_listening, mlflow_server


@dataclass
class LocalCluster:
    """A running cluster on this machine. Its head has no cores, as on a real one."""

    folder: Path
    cpus: int  # Of each node.
    port: int
    mlflow_port: int
    ray: Any
    variables: dict[str, str]  # The environment that nodes start in.
    mlflow: ExitStack

    @property
    def exports(self) -> dict[str, str]:
        """The variables that a shell needs to use this cluster."""
        return {
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.port}",
            "RAY_AUTH_TOKEN_PATH": str(self.folder / "token"),
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{self.mlflow_port}",
        }

    def start_mlflow(self) -> None:
        artifacts = ["--artifacts-destination", str(self.folder / ARTIFACTS)]
        database = f"{SQLITE}{url_escaped(str(self.folder))}/{DATABASE}"
        self.mlflow.enter_context(mlflow_server(database, self.mlflow_port, artifacts))

    def add_node(self, **settings: Any) -> Any:
        """Start a node. `settings` go to Ray's `Cluster.add_node`."""
        scratch = self.variables["RAY_TMPDIR"]
        # Without a folder of its own, it would unpack a job's files over those that another node is using.
        defaults = {"num_cpus": self.cpus, "temp_dir": f"{scratch}/{uuid.uuid4().hex[:3]}"}
        with environment(self.variables), starting_ray(scratch):
            return self.ray.add_node(node_ip_address="127.0.0.1", **(defaults | settings))


@contextmanager
def local_cluster(folder: Path, nodes: int = 2, port: int = 8265, mlflow_port: int = 5000) -> Iterator[LocalCluster]:
    """Run a cluster until the block ends. It listens on loopback alone, and Ray's token is written into `folder`."""
    for wanted_port in (port, mlflow_port):
        if is_listening(wanted_port):
            raise UserError(f"Port {wanted_port} is in use. Choose others with --port and --mlflow-port.")
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        token = restrict_to_loopback(stack, scratch)
        _write_private_file(folder / "token", token)
        from ray.cluster_utils import Cluster

        cluster = LocalCluster(
            folder=folder,
            cpus=max(1, (os.cpu_count() or 1) // nodes),
            port=port,
            mlflow_port=mlflow_port,
            ray=Cluster(),
            variables=_node_variables(scratch),
            mlflow=stack.enter_context(ExitStack()),
        )
        cluster.variables["MLFLOW_TRACKING_URI"] = cluster.exports["MLFLOW_TRACKING_URI"]
        stack.callback(_shut_down, cluster)
        dashboard = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
        cluster.add_node(num_cpus=0, num_gpus=0, temp_dir=f"{scratch}/ray", **dashboard)  # The head.
        for _ in range(nodes):
            cluster.add_node()
        cluster.start_mlflow()
        yield cluster


def _write_private_file(file: Path, text: str) -> None:
    """Write a file that only this user can read, even if an older one had other permissions."""
    file.unlink(missing_ok=True)
    file.touch(0o600)
    file.write_text(text)


def _node_variables(scratch: str) -> dict[str, str]:
    python_folder = Path(sys.executable).parent
    return {
        # Without a folder of its own it would be the cluster that RAY_ADDRESS=auto finds, also once it is gone.
        "RAY_TMPDIR": scratch,
        "PATH": f"{python_folder}{os.pathsep}{os.environ.get('PATH', '')}",  # A submitted job runs `python`.
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def processes_of(node: Any) -> list[psutil.Process]:
    """List a node's living daemons, and all that they have started."""
    daemons = [info.process for of_kind in node.all_processes.values() for info in of_kind]
    living = [daemon for daemon in daemons if daemon.poll() is None]
    return process_trees(psutil.Process(daemon.pid) for daemon in living)


def _shut_down(cluster: LocalCluster) -> None:
    kill_all([process for node in cluster.ray.list_all_nodes() for process in processes_of(node)])
    with environment(cluster.variables):
        cluster.ray.shutdown()
