"""Show a run's progress: a live line on a terminal, plain lines elsewhere."""

import statistics
import time
from collections.abc import Generator, Iterable
from datetime import timedelta

from xlm_platform.console import console, note, progress_bar
from xlm_platform.stream.plan import Plan
from xlm_platform.train.events import Event, Measured, Notice, Progress, Validated, mean_of

_SECONDS_BETWEEN_LINES = 5


def shown(events: Iterable[Event], plan: Plan) -> Generator[Event, None, None]:
    last_line, all_tokens = -float("inf"), sum(plan.tokens_before(plan.end).values())
    all_rows = _rows_from(plan, 0)
    with progress_bar() as bar:
        task = bar.add_task("step", total=plan.end, detail="starting", visible=False)
        for event in events:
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


def _rows_from(plan: Plan, step: int) -> int:
    return sum(max(0, stage.end - max(step, stage.start)) * stage.batch_size for stage in plan.stages)
