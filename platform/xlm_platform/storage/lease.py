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
_LOOKS_A_BEAT = 5
_FILE = "lease.json"
_LOCK = ".lock"


@dataclass(frozen=True)
class Beat:
    owner: str
    number: int
    host: str | None = None  # Without one, the lock alone tells whether the owner lives.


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
        (self.folder / _FILE).write_record(Beat(self.owner, number, socket.gethostname()))


@contextmanager
def exclusively(folder: Location) -> Iterator[Lease]:
    """Own the folder until the block ends. Raise UserError if a living command owns it."""
    with ExitStack() as stack:
        lock = Lock.UNSUPPORTED
        if folder.is_local:
            folder.make_folder()
            lock = stack.enter_context(disk_lock.holding(Path(folder.path, _LOCK)))
        if _owner_lives(folder, lock):
            raise UserError(f"Another command is at work in {folder}. Wait, or use name=OTHER.")
        lease = Lease(folder, uuid.uuid4().hex)
        lease.beat(0)
        stack.callback(_give_up, lease)
        stack.enter_context(_beating(lease))
        yield lease


def is_held(folder: Location) -> bool:
    """Tell whether a living command owns the folder."""
    lock = disk_lock.state_of(Path(folder.path, _LOCK)) if folder.is_local else Lock.UNSUPPORTED
    return _owner_lives(folder, lock)


def _owner_lives(folder: Location, lock: Lock) -> bool:
    if lock is Lock.TAKEN:
        return True
    beat = _read(folder)
    if beat is None:
        return False
    if lock is Lock.FREE and beat.host in (None, socket.gethostname()):
        return False
    return _beats_again(folder, beat)


def _beats_again(folder: Location, first: Beat) -> bool:
    """Watch the file. The owner's clock may differ from ours, so only a change says that it lives."""
    note(f"Watching for up to {BEAT_SECONDS * _MISSED_BEATS:.0f} s whether another command is at work in {folder}")
    for _ in range(_LOOKS_A_BEAT * _MISSED_BEATS):
        time.sleep(BEAT_SECONDS / _LOOKS_A_BEAT)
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
            with suppress(OSError, StorageFault):  # The storage may be back by the next beat.
                if ended.wait(BEAT_SECONDS) or not lease.is_ours():
                    return
                lease.beat(number)

    ended = threading.Event()
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
