"""Records on their way to MLflow. A thread sends them in order, and while the server is away they wait on storage."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from xlm_models.errors import UserError
from xlm_platform.network.uris import without_secrets
from xlm_platform.output.console import note
from xlm_platform.storage.location import Damaged, Location
from xlm_platform.tracking.client import RunClient, is_transient

RETRY_SECONDS = 10.0
_MOST_TRIES = 60  # For an entry that keeps failing while the server answers.


class EntryKind(StrEnum):
    """What an entry records. These strings are stored in the outbox's files, so they must never change."""

    START = "start"
    END = "end"
    END_CHILDREN = "end_children"
    PARAMETERS = "parameters"
    METRICS = "metrics"
    FILES = "files"
    TEXT = "text"
    CHECKPOINT = "checkpoint"
    PRUNED = "pruned"
    MODEL = "model"


_METHOD_BY_KIND: dict[str, Callable[..., None]] = {
    EntryKind.START: RunClient.start,
    EntryKind.END: RunClient.end,
    EntryKind.END_CHILDREN: RunClient.end_children,
    EntryKind.PARAMETERS: RunClient.log_parameters,
    EntryKind.METRICS: RunClient.log_metrics,
    EntryKind.FILES: RunClient.log_files,
    EntryKind.TEXT: RunClient.log_text,
    EntryKind.CHECKPOINT: RunClient.log_checkpoint,
    EntryKind.PRUNED: RunClient.mark_pruned,
    EntryKind.MODEL: RunClient.log_model,
}


@dataclass(frozen=True)
class Entry:
    """A call of one of RunClient's methods, to be made later."""

    method: str  # An EntryKind. As a string, a kind from a newer release costs that entry, and not its whole file.
    child: str | None
    arguments: list[Any]

    @property
    def can_be_stored(self) -> bool:
        """An entry that has a function among its arguments can only wait in memory."""
        return not any(map(callable, self.arguments))


@dataclass(frozen=True)
class OutboxFile:
    run_id: str
    entries: list[Entry]


class Outbox:
    """A queue of entries, and the thread that sends them.

    It begins with what an earlier command left in `folder` for the run `earlier_id`, even if that run is gone.
    """

    def __init__(self, client: RunClient, folder: Location, earlier_id: str | None) -> None:
        self.client = client
        self._folder = folder
        self._files = folder.children()
        self._entries = deque(_read_entries(self._files, run_ids=(client.run_id, earlier_id)))
        self._stored_count = len(self._entries)  # So many of the first entries are on storage.
        self._server_is_away = False
        self._closed = False
        self._tries = 0  # Of the first entry.
        self._reported_kinds: set[str] = set()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._send_until_closed, daemon=True)
        self._thread.start()

    def post(self, entry: Entry) -> None:
        with self._changed:
            self._entries.append(entry)
            self._changed.notify_all()

    def flush(self) -> None:
        """Wait until all is sent, unless the server is away."""
        with self._changed:
            self._changed.wait_for(lambda: self._server_is_away or not self._entries)

    def close(self) -> None:
        """Send what can be sent, store the rest, and tell the user if anything is left."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()
        if self._stored_count < len(self._entries):
            note(f"MLflow is still away, and some of its records are lost, since {self._folder} cannot be written to.")
        elif self._entries:
            note(f"MLflow is still away. Its records wait in {self._folder}, and the same command sends them.")

    def _send_until_closed(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._entries or self._closed)
                is_last_round = self._closed  # Read before sending, so that closing is followed by one more try.
            if self._entries:
                is_done = self._send(self._entries[0])
                if is_done:
                    self._drop_first()
                    continue
            self._store_new_entries()
            if is_last_round:
                return
            with self._changed:
                self._changed.notify_all()  # `flush` may be waiting to hear that the server is away.
                self._changed.wait_for(lambda: self._closed, RETRY_SECONDS)

    def _send(self, entry: Entry) -> bool:
        """Send one entry. Return False if it should be retried, and True if it was sent or has been given up."""
        try:
            method = _METHOD_BY_KIND[entry.method]
            method(self.client, entry.child, *entry.arguments)
        except Exception as error:
            reason = str(error) if isinstance(error, UserError) else without_secrets(str(error))[:200]
            server_answers = self.client.answers()
            if server_answers:
                self._tries += 1
            # A server's own fault gets some minutes, but must not hold up the other entries for ever.
            is_worth_retrying = not server_answers or (is_transient(error) and self._tries < _MOST_TRIES)
            if is_worth_retrying:
                self._mark_server_away(reason)
                return False
            self._report_once(entry.method, reason)
        self._server_is_away = False
        self._tries = 0
        return True

    def _mark_server_away(self, reason: str) -> None:
        if not self._server_is_away:
            note(f"MLflow is away. Its records wait until it is back. {reason}")
        self._server_is_away = True

    def _report_once(self, kind: str, reason: str) -> None:
        if kind not in self._reported_kinds:
            self._reported_kinds.add(kind)
            note(f"MLflow did not get a record ({kind}): {reason}")

    def _drop_first(self) -> None:
        """Take the first entry off the queue. Once none of the stored entries is left, remove their files."""
        self._stored_count = max(0, self._stored_count - 1)
        if self._stored_count == 0:
            with suppress(OSError):
                while self._files:
                    self._files.pop().remove()
        with self._changed:
            self._entries.popleft()
            self._changed.notify_all()

    def _store_new_entries(self) -> None:
        with self._changed:
            new_entries = list(self._entries)[self._stored_count :]
        storable = [entry for entry in new_entries if entry.can_be_stored]
        with suppress(OSError, UserError):  # They are in memory too.
            if storable:
                file = self._folder / f"{time.time_ns()}.json"
                file.write_record(OutboxFile(self.client.run_id, storable))
                self._files.append(file)
            self._stored_count += len(new_entries)


def _read_entries(files: list[Location], run_ids: tuple[str | None, ...]) -> list[Entry]:
    """Read the entries that wait for one of these runs. A damaged file is passed over."""
    entries = []
    for file in files:
        with suppress(Damaged):
            stored = file.read_record(OutboxFile)
            if stored and stored.run_id in run_ids:
                entries += stored.entries
    return entries
