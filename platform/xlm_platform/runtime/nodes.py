"""What a cluster has, and whether its nodes are fit to run a job. Some of this needs Ray's private interfaces."""

import json
import uuid
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path

import ray
import xxhash

import xlm_models
import xlm_platform
from xlm_models.errors import UserError
from xlm_platform.storage.layout import LOGS
from xlm_platform.storage.location import Location

_PACKAGES = ("torch", "numpy", "pyarrow", "sentencepiece", "safetensors")  # Ray checks itself and Python.
_SECONDS_TO_ANSWER = 120


def live_nodes() -> dict[str, dict[str, float]]:
    """Each one's resources, by its id. One that is being drained does not count."""
    leaving = ray._private.state.state.get_draining_nodes()
    return {
        node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving
    }


def is_growing() -> bool:
    """Whether either of Ray's two autoscalers is asking for nodes."""
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.experimental.internal_kv import _internal_kv_get

    new = get_cluster_status(ray.get_runtime_context().gcs_address)
    status = json.loads(_internal_kv_get(ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    old = [status.get("autoscaler_report", {}).get(key) for key in ("pending_launches", "pending_nodes")]
    return any([new.pending_launches, new.pending_nodes, new.failed_launches, *old])


def check_nodes(nodes: Collection[str], storage: Location) -> None:
    """Each must have our versions, and read and write the storage. One that dies meanwhile is let go."""
    if not nodes:
        return
    probe, ours = storage / LOGS / f"probe-{uuid.uuid4().hex}", _versions()
    hosts = {node["NodeID"]: f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})" for node in ray.nodes()}
    (probe / "driver").write(b"")
    look = ray.remote(_look)
    asked = {look.options(num_cpus=0, label_selector={"ray.io/node-id": id}).remote(probe, id): id for id in nodes}
    try:
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=_SECONDS_TO_ANSWER)[0]:
            if problem := _problem(answer, ours, storage):
                raise UserError(f"The node {hosts[asked[answer]]} {problem}")
    finally:
        probe.remove()


def _problem(
    answer: "ray.ObjectRef[tuple[dict[str, str], str | None]]", ours: dict[str, str], storage: Location
) -> str:
    try:
        theirs, trouble = ray.get(answer)
    except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
        return f"cannot run xlm-platform. Install it there. It said: {str(error).strip().splitlines()[-1]}"
    except ray.exceptions.RayError:
        return ""
    if other := [f"{name} {theirs[name]}, not {ours[name]}" for name in ours if theirs[name] != ours[name]]:
        return f"has other versions than this command: {'; '.join(other)}. Install the same on every node."
    if trouble:
        return f"cannot use {storage}: {trouble}. Set storage to a bucket or a folder that every node shares."
    return ""


def _look(probe: Location, name: str) -> tuple[dict[str, str], str | None]:
    try:
        if not (probe / "driver").exists():
            return _versions(), "it does not see what this command wrote there"
        (probe / name).write(b"")
    except (OSError, UserError) as error:
        return _versions(), str(error)
    return _versions(), None


def _versions() -> dict[str, str]:
    """A head often has torch's CPU build, which differs only after the `+`."""
    roots = (Path(xlm_models.__file__).parent, Path(xlm_platform.__file__).parent)
    code = b"".join(path.read_bytes() for root in roots for path in sorted(root.rglob("*.py")))
    packages = {name: version(name).partition("+")[0] for name in _PACKAGES}
    return packages | {"xlm-platform": xxhash.xxh3_64_hexdigest(code)[:8]}
