"""The one way in which a command asks its workers, on any node, to save and stop."""

import threading
from dataclasses import dataclass
from typing import Any

import ray


class StopSwitch:
    """An actor whose `wait_for_stop` returns once the command has called `request_stop`."""

    def __init__(self) -> None:
        self._requested = threading.Event()

    def request_stop(self) -> None:
        self._requested.set()

    def wait_for_stop(self) -> None:
        self._requested.wait()


@dataclass(frozen=True)
class StopCheck:
    """Calling it tells whether the stop has been requested. That sends no message, so every step can ask."""

    request: "ray.ObjectRef[None]"

    @classmethod
    def of(cls, switch: Any) -> "StopCheck":
        return cls(switch.wait_for_stop.remote())

    def __call__(self) -> bool:
        ready, _ = ray.wait([self.request], timeout=0)
        if ready:
            ray.get(self.request)  # This raises if the actor has died, which is no request to stop.
        return bool(ready)


def start_switch(kind: type[StopSwitch], *arguments: Any) -> Any:
    """Start the actor on this process's node, so that the loss of a worker's node leaves it alone."""
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(kind).options(num_cpus=0, max_concurrency=8, label_selector=this_node).remote(*arguments)
