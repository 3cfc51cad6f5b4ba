"""Ctrl-C, SIGTERM, SIGHUP and a closed pipe as a request to save first, and then to stop."""

import signal
import threading
import time
from contextlib import ExitStack
from typing import Any

from xlm_platform.output.console import note, reader_left


class StopRequest(ExitStack):
    """From `listen` on, a signal only makes this request. The block then ends in KeyboardInterrupt."""

    def __init__(self) -> None:
        super().__init__()
        self._listening, self._first_at, self._told = False, 0.0, False

    def listen(self) -> None:
        if self._listening or threading.current_thread() is not threading.main_thread():
            return
        self._listening = True
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                self.callback(signal.signal, number, signal.signal(number, self._hear))

    def made(self) -> bool:
        if reader_left.is_set() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, it goes on.
            self._first_at = self._first_at or time.monotonic()
        if self._first_at and not self._told:
            self._told = True
            note("Saving after this step, and then stopping. Ctrl-C now stops at once.")
        return self._told

    def _hear(self, number: int, _: object) -> None:
        # A wrapper such as `uv run` passes on a signal that we have had already.
        if self._first_at and number == signal.SIGINT and time.monotonic() - self._first_at > 1:
            raise KeyboardInterrupt
        self._first_at = self._first_at or time.monotonic()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if self._first_at and kind is None:
            note("Stopped. The same command goes on from the last checkpoint.")
            raise KeyboardInterrupt
