"""Messages and progress, on standard error. Results go to standard output, and never through here."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TextColumn

from xlm_platform.network.uris import without_secrets

# Set once nobody reads standard error any more: its pipe is closed, or its terminal has hung up.
reader_left = threading.Event()


class _StandardError:
    """A stream that loses what cannot be written, so that a message never keeps a command from saving."""

    def __init__(self) -> None:
        self.pinned: IO[str] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pinned or sys.stderr, name)

    def write(self, text: str) -> int:
        stream = self.pinned or sys.stderr
        try:
            stream.write(text)
            stream.flush()
        except OSError:
            reader_left.set()
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return len(text)


_stream = _StandardError()
# Language codes and paths are the user's text, and never markup.
console = Console(file=cast(IO[str], _stream), markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def keeping_the_terminal() -> Iterator[None]:
    """Go on writing to the present standard error while `sys.stderr` is redirected."""
    before = _stream.pinned
    _stream.pinned = sys.stderr
    try:
        yield
    finally:
        _stream.pinned = before


def note(message: str) -> None:
    console.print(without_secrets(message))


def some_of(names: Sequence[str], most: int = 10) -> str:
    """List the first names, and count the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def progress_bar(counted: bool = True) -> Progress:
    """Make a bar that is live on a terminal, and shows nothing elsewhere. Its tasks take a `detail` field."""
    columns: list[ProgressColumn] = [TextColumn("{task.description}", markup=False), BarColumn(bar_width=20)]
    if counted:
        columns.append(MofNCompleteColumn())
    columns.append(TextColumn("{task.fields[detail]}", markup=False))
    return Progress(
        *columns,
        console=console,
        disable=not console.is_terminal,
        transient=True,
        refresh_per_second=1,
        redirect_stdout=False,
        redirect_stderr=False,
    )
