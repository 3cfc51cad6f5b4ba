"""How preparation hands out its work, and shows how far it is."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeVar

from rich.filesize import decimal

from xlm_platform.output.console import console, note, progress_bar

Key = TypeVar("Key")
Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_BETWEEN_LINES = 10
_MOST_POLLED = 64


@dataclass(frozen=True)
class MapStage:
    description: str
    size: Callable[[Any], int] | None = None  # An item's bytes.
    done: Callable[[Any], int] | None = None  # How many of them an unfinished item has behind it.
    worth_ray_bytes: int = 1 << 23  # Less than this is done sooner than Ray starts.


class Map(Protocol):
    """Runs a function on each item and gives the results in order, as `Runtime.map` does on Ray Data."""

    def __call__(
        self, function: Callable[[Item], Result], items: Sequence[Item], work: MapStage
    ) -> Iterator[Result]: ...


def fill(
    known: Mapping[Key, Result | None],
    item_of: Callable[[Key], Item],
    make: Callable[[Item], Result],
    run: Map,
    work: MapStage,
) -> dict[Key, Result]:
    """`known`, with what is None made."""
    missing = [key for key, result in known.items() if result is None]
    made = dict(zip(missing, run(make, [item_of(key) for key in missing], work), strict=True))
    return {key: made[key] if result is None else result for key, result in known.items()}


def tracked(results: Iterable[Result], items: Sequence[Any], work: MapStage) -> Iterator[Result]:
    """Passes the results on, and meanwhile shows bytes and time left: live on a terminal, and else now and then."""
    sizes = [work.size(item) if work.size else 1 for item in items]
    start, finished, stop = time.monotonic(), 0, threading.Event()

    def watch() -> None:
        while not stop.wait(1 if console.is_terminal else _SECONDS_BETWEEN_LINES):
            count = finished
            done = sum(sizes[:count]) + (sum(map(work.done, items[count : count + _MOST_POLLED])) if work.done else 0)
            detail = f"{decimal(done)} of {decimal(sum(sizes))}" if work.size else ""
            if done:
                detail += f"  {timedelta(seconds=round((time.monotonic() - start) * (sum(sizes) / done - 1)))} left"
            bar.update(task, completed=done, detail=detail)
            if detail and not console.is_terminal:
                note(f"{work.description}: {detail.strip()}")

    with progress_bar(counted=False) as bar:
        task = bar.add_task(work.description, total=sum(sizes), detail="")
        threading.Thread(target=watch, daemon=True).start()
        try:
            for result in results:
                finished += 1
                yield result
        finally:
            stop.set()
    amount = f"{decimal(sum(sizes))} in " if work.size else ""
    note(f"{work.description} ({amount}{time.monotonic() - start:.0f} s)")
