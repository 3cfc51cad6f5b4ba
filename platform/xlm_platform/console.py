"""Messages and progress, on standard error. Results go to standard output, and never through here."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

# Language codes and paths are the user's text, and never markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(message: str) -> None:
    console.print(message)


def progress_bar(counted: bool = True) -> Progress:
    """A live bar on a terminal, and nothing elsewhere. Its tasks take a `detail` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        *([MofNCompleteColumn()] if counted else []),
        TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        disable=not console.is_terminal,
        transient=True,
        refresh_per_second=1,
        redirect_stdout=False,
        redirect_stderr=False,
    )
