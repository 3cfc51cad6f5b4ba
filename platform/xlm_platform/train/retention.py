"""Which checkpoints a run keeps. That is its own decision: MLflow is only asked which ones users have registered."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from xlm_models.errors import UserError
from xlm_platform.output.console import note
from xlm_platform.storage.location import Damaged
from xlm_platform.tracking.client import is_refusal
from xlm_platform.tracking.tracker import Tracker
from xlm_platform.train.planning.run import Run

_REGISTERED = "registered.json"


@dataclass(frozen=True)
class Registered:
    """MLflow's last answer, which stands while there is no other."""

    steps: list[int]
    asked_at: int  # The run's step then. A checkpoint up to it may have been registered since.


class Retention:
    """Prunes on a thread, so that neither a slow MLflow nor a slow storage holds up the command."""

    def __init__(self, run: Run, tracker: Tracker, start: int) -> None:
        self.run = run
        self.tracker = tracker
        self.file = run.folder / _REGISTERED
        self.registered = Registered([], asked_at=start)
        if start:
            with suppress(Damaged):
                self.registered = self.file.read_record(Registered) or self.registered
        self.thread = ThreadPoolExecutor(1)
        self.latest: Future[None] | None = None
        self.told_of_refusal = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.thread.shutdown()
        if self.latest:
            self.latest.result()

    def prune_after(self, step: int) -> None:
        """Prune now that `step` is saved. An earlier request that still waits is no longer needed."""
        if self.latest:
            was_waiting = self.latest.cancel()
            if self.latest.done() and not was_waiting:
                self.latest.result()  # This raises what went wrong in it.
        self.latest = self.thread.submit(self._prune, step)

    def _prune(self, step: int) -> None:
        unknown_up_to = self._ask_mlflow(step)
        try:
            removed = self.run.prune(step, lambda older: older in self.registered.steps or older <= unknown_up_to)
            self.file.write_record(self.registered)
        except (OSError, UserError) as error:
            note(f"Old checkpoints were not pruned, which is tried again after the next save: {error}")
            return
        if removed:
            self.tracker.pruned(removed)

    def _ask_mlflow(self, step: int) -> int:
        """Learn what is registered. During an outage, return the last step that may be registered without our knowing.

        No later one can be, so an outage of any length keeps only the checkpoints that there were when it began.
        """
        try:
            self.registered = Registered(sorted(self.tracker.registered_steps()), asked_at=step)
        except Exception as error:
            if not is_refusal(error):
                return self.registered.asked_at
            if not self.told_of_refusal:
                self.told_of_refusal = True
                note(f"MLflow does not say what is registered, so registering a checkpoint does not keep it: {error}")
        return 0
