"""Show a run's progress: a live line on a terminal, plain lines elsewhere."""

import time
from collections.abc import Generator, Iterable
from datetime import timedelta

from xlm_platform.console import console, note, progress_bar
from xlm_platform.stream.plan import Plan
from xlm_platform.train.events import Event, Notice, Progress, Validated, mean_of

_SECONDS_BETWEEN_LINES = 5


def shown(events: Iterable[Event], plan: Plan) -> Generator[Event, None, None]:
    last_line = -float("inf")
    with progress_bar() as bar:
        task = bar.add_task("step", total=plan.end, detail="starting", visible=False)
        for event in events:
            match event:
                case Notice(message):
                    note(message)
                case Progress(step, loss):
                    tokens_left = (plan.rows_through(plan.end) - plan.rows_through(step)) * plan.seq_len
                    left = timedelta(seconds=round(tokens_left / event.tokens_per_second_overall))
                    detail = f"loss {loss:.3f}  {event.tokens_per_second:,.0f} tokens/s  {left} left"
                    bar.update(task, completed=step, detail=detail, visible=True)
                    if not console.is_terminal and (
                        time.monotonic() - last_line > _SECONDS_BETWEEN_LINES or step == plan.end
                    ):
                        last_line = time.monotonic()
                        note(f"step {step:,}/{plan.end:,}  {detail}")
                case Validated(step, scores):
                    note(
                        f"step {step:,}: validation loss {mean_of(scores):.3f} "
                        f"(unigram {mean_of(scores, 'unigram_loss'):.3f}), "
                        f"accuracy {mean_of(scores, 'accuracy'):.1%}"
                    )
            yield event
