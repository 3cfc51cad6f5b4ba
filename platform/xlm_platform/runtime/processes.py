"""Finding and ending the processes that this one started."""

import time
from contextlib import suppress

import psutil


def mentions(process: psutil.Process, text: str) -> bool:
    with suppress(psutil.NoSuchProcess):
        return any(text in argument for argument in process.cmdline())
    return False


def with_descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill_all(started: list[psutil.Process]) -> None:
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 2
    while any(map(is_alive, started)) and time.monotonic() < deadline:
        time.sleep(0.02)


def is_alive(process: psutil.Process) -> bool:
    """An orphan that has ended stays listed until the system's first process gets round to it."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
