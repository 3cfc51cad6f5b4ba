"""Records on their way to MLflow. A thread sends them in order, and while the server is away they wait on storage."""

import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from xlm_models.errors import UserError
from xlm_platform.network.uris import without_secrets
from xlm_platform.output.console import note
from xlm_platform.storage.location import Damaged, Location
from xlm_platform.tracking.client import RunClient, is_transient

RETRY_SECONDS, _TRIES = 10.0, 60


@dataclass(frozen=True)
class Entry:
    """A call of one of the server's methods. One with a function among its arguments waits in memory alone."""

    method: str
    child: str | None
    arguments: list[Any]


@dataclass(frozen=True)
class Waiting:
    run_id: str
    entries: list[Entry]


class Outbox:
    """It begins with what an earlier command left in `folder` for the run `earlier_id`, even if that is gone."""

    def __init__(self, server: RunClient, folder: Location, earlier_id: str | None) -> None:
        self.server, self.folder, self.files = server, folder, folder.children()
        self.entries: deque[Entry] = deque()
        for file in self.files:
            with suppress(Damaged):
                if (waiting := file.read_record(Waiting)) and waiting.run_id in (server.run_id, earlier_id):
                    self.entries += waiting.entries
        self.stored = len(self.entries)  # So many of the first ones are on storage.
        self.away, self.closed, self.tries = False, False, 0
        self.told: set[str] = set()
        self.changed = threading.Condition()
        self.thread = threading.Thread(target=self._send_all, daemon=True)
        self.thread.start()

    def post(self, entry: Entry) -> None:
        with self.changed:
            self.entries.append(entry)
            self.changed.notify_all()

    def flush(self) -> None:
        """Waits until all is sent, unless the server is away."""
        with self.changed:
            self.changed.wait_for(lambda: self.away or not self.entries)

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()
        self.thread.join()
        if self.stored < len(self.entries):
            note(f"MLflow is still away, and some of its records are lost, since {self.folder} cannot be written to.")
        elif self.entries:
            note(f"MLflow is still away. Its records wait in {self.folder}, and the same command sends them.")

    def _send_all(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.entries or self.closed)
                closed = self.closed
            if self.entries and self._sent(self.entries[0]):
                self._done_with_first()
                continue
            self._store()
            if closed:
                return
            with self.changed:
                self.changed.notify_all()
                self.changed.wait_for(lambda: self.closed, RETRY_SECONDS)

    def _sent(self, entry: Entry) -> bool:
        """Or given up. A server's own fault gets some minutes, but must not hold up the rest for ever."""
        try:
            getattr(self.server, entry.method)(entry.child, *entry.arguments)
        except Exception as error:
            reason = str(error) if isinstance(error, UserError) else without_secrets(str(error))[:200]
            answers = self.server.answers()
            self.tries += answers
            if not answers or (is_transient(error) and self.tries < _TRIES):
                if not self.away:
                    note(f"MLflow is away. Its records wait until it is back. {reason}")
                self.away = True
                return False
            if entry.method not in self.told:
                self.told.add(entry.method)
                note(f"MLflow did not get a record ({entry.method}): {reason}")
        self.away, self.tries = False, 0
        return True

    def _done_with_first(self) -> None:
        self.stored = max(0, self.stored - 1)
        with suppress(OSError):
            while self.files and not self.stored:
                self.files.pop().remove()
        with self.changed:
            self.entries.popleft()
            self.changed.notify_all()

    def _store(self) -> None:
        with self.changed:
            new = list(self.entries)[self.stored :]
        with suppress(OSError, UserError):  # They are in memory too.
            if lasting := [entry for entry in new if not any(map(callable, entry.arguments))]:
                (file := self.folder / f"{time.time_ns()}.json").write_record(Waiting(self.server.run_id, lasting))
                self.files.append(file)
            self.stored += len(new)
