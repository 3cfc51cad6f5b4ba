"""One command at a time in a folder, on a disk or on object storage.

The owner's name stands in a file, which every writer checks before it writes. So a command that was given up for dead,
or a worker that outlived its command, can do no harm. A disk's lock tells whether the owner lives. Object storage has
none, so there the owner keeps changing the file.
"""

import itertools
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from filelock import FileLock, Timeout

from xlm_models.errors import UserError
from xlm_platform.console import note
from xlm_platform.storage import Damaged, Location

BEAT_SECONDS, _MISSED_BEATS = 5.0, 4
_FILE, _LOCK = "lease.json", ".lock"


@dataclass(frozen=True)
class Beat:
    owner: str
    number: int


@dataclass(frozen=True)
class Lease:
    folder: Location
    owner: str

    def is_ours(self) -> bool:
        return (beat := _read(self.folder)) is not None and beat.owner == self.owner

    def check(self) -> None:
        if not self.is_ours():
            raise UserError(f"Another command has taken over {self.folder}, so this one stops.")

    def beat(self, number: int) -> None:
        (self.folder / _FILE).write_record(Beat(self.owner, number))


@contextmanager
def exclusively(folder: Location) -> Iterator[Lease]:
    lease, busy = Lease(folder, uuid.uuid4().hex), f"Another command is at work in {folder}. Wait, or use name=OTHER."
    with ExitStack() as stack:
        if folder.is_local:
            folder.make_folder()
            try:
                stack.enter_context(FileLock(f"{folder.path}/{_LOCK}").acquire(timeout=0))
            except Timeout:
                raise UserError(busy) from None
        elif is_held(folder):
            raise UserError(busy)
        lease.beat(0)
        stack.callback(_give_up, lease)
        if not folder.is_local:
            stack.enter_context(_beating(lease))
        yield lease


def is_held(folder: Location) -> bool:
    if (first := _read(folder)) is None:
        return False
    if folder.is_local:
        with suppress(Timeout), FileLock(f"{folder.path}/{_LOCK}").acquire(timeout=0):
            return False
        return True
    note(f"Watching for up to {BEAT_SECONDS * _MISSED_BEATS:.0f} s whether another command is at work in {folder}")
    for _ in range(5 * _MISSED_BEATS):  # Its clock may differ from ours, so only a change says that it lives.
        time.sleep(BEAT_SECONDS / 5)
        if (now := _read(folder)) != first:
            return now is not None
    return False


def _read(folder: Location) -> Beat | None:
    with suppress(Damaged):
        return (folder / _FILE).read_record(Beat)
    return None


def _give_up(lease: Lease) -> None:
    with suppress(OSError):
        if lease.is_ours():
            (lease.folder / _FILE).remove()


@contextmanager
def _beating(lease: Lease) -> Iterator[None]:
    def beat() -> None:
        for number in itertools.count(1):
            with suppress(OSError):  # The storage may be back by the next beat.
                if ended.wait(BEAT_SECONDS) or not lease.is_ours():
                    return
                lease.beat(number)

    ended, thread = threading.Event(), threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
