"""Show a run's progress: a live line on a terminal, plain lines elsewhere."""

import statistics
import threading
import time
from collections.abc import Generator, Iterable
from datetime import timedelta
from typing import Self

from xlm_platform.output.console import console, note, progress_bar
from xlm_platform.scores.validation import mean_of
from xlm_platform.stream.plan import Plan
from xlm_platform.train.events import Busy, Event, Measured, Notice, Progress, Saved, Validated

_SECONDS_BETWEEN_LINES = 5
SECONDS_BETWEEN_REMINDERS = 10


def shown(events: Iterable[Event], plan: Plan) -> Generator[Event, None, None]:
    last_line, all_tokens = -float("inf"), sum(plan.tokens_before(plan.end).values())
    all_rows = _rows_from(plan, 0)
    with progress_bar() as bar, _Reminder() as reminder:
        task = bar.add_task("step", total=plan.end, detail="starting", visible=False)
        for event in events:
            if not isinstance(event, Saved):  # A save may end in the middle of other work.
                reminder.doing = event.doing if isinstance(event, Busy) else ""
            match event:
                case Notice(message):
                    note(message)
                case Progress(step, loss):
                    tokens_left = all_tokens * _rows_from(plan, step) / all_rows
                    left = timedelta(seconds=round(tokens_left / event.tokens_per_second_overall))
                    detail = f"loss {loss:.3f}  {event.tokens_per_second:,.0f} tokens/s  {left} left"
                    bar.update(task, completed=step, detail=detail, visible=True)
                    if not console.is_terminal and (
                        time.monotonic() - last_line > _SECONDS_BETWEEN_LINES or step == plan.end
                    ):
                        last_line = time.monotonic()
                        note(f"step {step:,}/{plan.end:,}  {detail}")
                case Validated(step, scores):
                    for objective, own in scores.items():
                        note(
                            f"step {step:,}: {objective.upper()} validation loss {mean_of(own):.3f} "
                            f"(unigram {mean_of(own, 'unigram_loss'):.3f}), accuracy {mean_of(own, 'accuracy'):.1%}"
                        )
                case Measured(_, measures):
                    means = (f"{name} {statistics.fmean(own.values()):.3f}" for name, own in measures.items())
                    note(f"{event.title}: {', '.join(means)}")
            yield event


class _Reminder:
    """Says now and then what the run is doing, for as long as that is not training."""

    def __init__(self) -> None:
        self.doing = ""
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._remind, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def _remind(self) -> None:
        seconds = 0
        while not self._ended.wait(1):
            doing = self.doing
            seconds = seconds + 1 if doing else 0
            if doing and seconds % SECONDS_BETWEEN_REMINDERS == 0:
                note(f"{doing} ({seconds} s so far)")


def _rows_from(plan: Plan, step: int) -> int:
    return sum(max(0, stage.end - max(step, stage.start)) * stage.batch_size for stage in plan.stages)
