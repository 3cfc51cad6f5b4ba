"""How a signal to the command reaches its trials, on any node, so that they save before they stop."""

import time
from contextlib import suppress
from typing import Any

from ray import tune

from xlm_platform.runtime.signals import StopRequest
from xlm_platform.search.records import Paused
from xlm_platform.storage.location import Location


class Raised:
    """Whether the flag, which is a file, is there. It looks once a second."""

    def __init__(self, flag: Location) -> None:
        self.flag, self.raised, self.looked_at = flag, False, 0.0

    def __call__(self) -> bool:
        if not self.raised and time.monotonic() - self.looked_at > 1:
            with suppress(OSError):
                self.looked_at, self.raised = time.monotonic(), self.flag.exists()
        return self.raised


class PassOn(tune.Callback):
    """Raises the flag once the command has had a signal."""

    def __init__(self, stop: StopRequest, flag: Location) -> None:
        self.stop, self.flag, self.raised = stop, flag, False

    def on_step_begin(self, iteration: int, trials: list[Any], **_: Any) -> None:
        if self.stop.made() and not any(trial.status == "RUNNING" for trial in trials):
            raise Paused  # Others may wait for room without end, and have nothing to save.
        if self.stop.made() and not self.raised:
            self.flag.write(b"")
            self.raised = True

    def __getstate__(self) -> dict[str, Any]:
        return {}
