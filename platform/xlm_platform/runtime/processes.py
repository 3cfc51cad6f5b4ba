"""Finding and ending the processes that this one started."""

import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

_SECONDS_TO_DIE = 2


def mentions(process: psutil.Process, text: str) -> bool:
    """Tell whether the text occurs in the process's command line."""
    with suppress(psutil.NoSuchProcess):
        return any(text in argument for argument in process.cmdline())
    return False


def with_descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def process_trees(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """List these processes and all their descendants."""
    return [process for root in roots for process in with_descendants(root)]


def kill_all(started: list[psutil.Process]) -> None:
    """Kill the processes, and wait a moment for them to end."""
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while any(map(is_alive, started)) and time.monotonic() < deadline:
        time.sleep(0.02)


def is_alive(process: psutil.Process) -> bool:
    """Tell whether a process still runs. An orphan that has ended stays listed, as a zombie, until it is reaped."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
