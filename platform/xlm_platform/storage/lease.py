"""One command at a time in a folder, on a disk or on object storage.

The owner's name stands in a file, which every writer checks before it writes. So a command that was given up for dead,
or a worker that outlived its command, can do no harm. The owner keeps changing the file, to show that it lives.
A disk's lock tells that at once, but only of an owner on this host: a shared disk may keep each host's locks to itself.
"""

import itertools
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from xlm_models.errors import UserError
from xlm_platform.output.console import note
from xlm_platform.storage import disk_lock
from xlm_platform.storage.disk_lock import Lock
from xlm_platform.storage.location import Damaged, Location, StorageFault

BEAT_SECONDS = 5.0
_MISSED_BEATS = 4
_POLLS_PER_BEAT = 5
_LEASE_FILE = "lease.json"
_LOCK_FILE = ".lock"


@dataclass(frozen=True)
class Beat:
    """The owner's heartbeat, as it stands in the lease's file."""

    owner: str
    number: int
    host: str | None = None  # Without one, the lock alone tells whether the owner lives.


@dataclass(frozen=True)
class Lease:
    folder: Location
    owner: str

    def is_ours(self) -> bool:
        beat = _read_beat(self.folder)
        return beat is not None and beat.owner == self.owner

    def check(self) -> None:
        """Raise UserError if another command has taken over the folder."""
        if not self.is_ours():
            raise UserError(f"Another command has taken over {self.folder}, so this one stops.")

    def beat(self, number: int) -> None:
        (self.folder / _LEASE_FILE).write_record(Beat(self.owner, number, socket.gethostname()))


@contextmanager
def hold_lease(folder: Location) -> Iterator[Lease]:
    """Own the folder until the block ends. Raise UserError if a living command owns it."""
    with ExitStack() as stack:
        lock = Lock.UNSUPPORTED
        if folder.is_local:
            folder.make_folder()
            lock = stack.enter_context(disk_lock.holding(Path(folder.path, _LOCK_FILE)))
        if _owner_lives(folder, lock):
            raise UserError(f"Another command is at work in {folder}. Wait, or use name=OTHER.")
        lease = Lease(folder, uuid.uuid4().hex)
        lease.beat(0)
        stack.callback(_release, lease)
        stack.enter_context(_beating(lease))
        yield lease


def is_held(folder: Location) -> bool:
    """Tell whether a living command owns the folder."""
    lock = disk_lock.state_of(Path(folder.path, _LOCK_FILE)) if folder.is_local else Lock.UNSUPPORTED
    return _owner_lives(folder, lock)


def _owner_lives(folder: Location, lock: Lock) -> bool:
    if lock is Lock.TAKEN:
        return True
    beat = _read_beat(folder)
    if beat is None:
        return False
    owner_was_on_this_host = beat.host in (None, socket.gethostname())
    if lock is Lock.FREE and owner_was_on_this_host:
        return False
    return _beats_again(folder, beat)


def _beats_again(folder: Location, first: Beat) -> bool:
    """Wait to see whether the heartbeat goes on. The owner's clock may differ from ours, so only a change tells."""
    note(f"Watching for up to {BEAT_SECONDS * _MISSED_BEATS:.0f} s whether another command is at work in {folder}")
    for _ in range(_POLLS_PER_BEAT * _MISSED_BEATS):
        time.sleep(BEAT_SECONDS / _POLLS_PER_BEAT)
        latest = _read_beat(folder)
        if latest != first:
            return latest is not None
    return False


def _read_beat(folder: Location) -> Beat | None:
    with suppress(Damaged):
        return (folder / _LEASE_FILE).read_record(Beat)
    return None


def _release(lease: Lease) -> None:
    with suppress(OSError):
        if lease.is_ours():
            (lease.folder / _LEASE_FILE).remove()


@contextmanager
def _beating(lease: Lease) -> Iterator[None]:
    """Keep up the heartbeat in a thread, until the block ends or the lease is lost."""
    ended = threading.Event()

    def keep_beating() -> None:
        for number in itertools.count(1):
            if ended.wait(BEAT_SECONDS):
                return
            with suppress(OSError, StorageFault):  # The storage may be back by the next beat.
                if not lease.is_ours():
                    return
                lease.beat(number)

    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
