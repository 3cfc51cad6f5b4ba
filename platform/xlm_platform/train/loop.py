"""The training loop: batches in, events out. It knows nothing of Ray, MLflow or storage."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from xlm_models.batch import Batch
from xlm_models.errors import UserError
from xlm_models.step import Step
from xlm_platform.train.events import Event, Notice, Scores, Validated
from xlm_platform.train.meter import Meter
from xlm_platform.train.stopping import Watch

MOST_SKIPPED_IN_A_ROW = 10


class Diverged(UserError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"Training diverged: by step {step:,} the loss or its gradient was no longer finite. "
            "The last good checkpoint is kept. Start again under another name, with a lower train.lr."
        )


@dataclass(frozen=True)
class Intervals:
    log: int
    valid: int
    checkpoint: int


class Course(Protocol):
    """What the loop needs of a plan, be it for pretraining or for a task."""

    @property
    def seed(self) -> int: ...
    @property
    def end(self) -> int: ...
    def lr(self, step: int) -> float: ...
    def batch_size(self, step: int) -> int: ...


def train_loop(
    step: Step,
    batches: Iterable[Batch[Tensor]],
    plan: Course,
    every: Intervals,
    validate: Callable[[], Scores],
    save: Callable[[int, Scores, float], None],
    watch: Watch,
    start: int = 0,
    rank: int = 0,
    interrupted: Callable[[], bool] = lambda: False,
) -> Iterator[Event]:
    """Train from `start` until the plan ends, patience is spent, or all ranks hear that they are interrupted.

    `save` takes a step, its scores and the rate so far.
    """
    meter, due = Meter(step), _Due(every, plan.end)
    for number, batch in enumerate(meter.waiting_for(batches), start):
        lr, rows, done = plan.lr(number), plan.batch_size(number), number + 1
        result = step(batch, lr, dropout_seed(plan.seed, number, rank), rows)
        meter.add(result, batch, rows)
        if not due.anything(done, due.leaving or interrupted()):
            continue  # Nothing above waits for the device.

        yield (progress := meter.read(done, lr))
        if (skipped := int(result.skipped_in_a_row)) >= MOST_SKIPPED_IN_A_ROW:
            raise Diverged(done)
        with meter.timing("validating"):
            if scores := _finite(validate(), done) if due.validation else {}:
                yield Validated(done, scores)
        # While steps are being skipped the weights are suspect, so a checkpoint waits for a clean step.
        if (not skipped and (watch.see(scores) or due.checkpoint or watch.spent)) or done == plan.end:
            with meter.timing("saving"):
                save(done, scores, progress.tokens_per_second_overall)
            due.checkpoint = False
        if watch.spent and done < plan.end:
            yield Notice(f"Stopping early: the validation loss has not improved in {watch.stale} rounds.")
        if watch.spent or (due.leaving and not due.checkpoint):
            return


@dataclass
class _Due:
    """What is to be done after a step. A checkpoint stays due until it is made."""

    every: Intervals
    end: int
    validation: bool = False
    checkpoint: bool = False
    leaving: bool = False

    def anything(self, done: int, leaving: bool) -> bool:
        self.leaving, self.validation = leaving, done == self.end or done % self.every.valid == 0
        self.checkpoint |= leaving or done % self.every.checkpoint == 0
        return self.validation or self.checkpoint or done % self.every.log == 0


def _finite(scores: Scores, step: int) -> Scores:
    if not all(math.isfinite(score.loss) for own in scores.values() for score in own.values()):
        raise Diverged(step)
    return scores


def dropout_seed(seed: int, step: int, rank: int) -> int:
    return int(np.random.SeedSequence([seed, step], spawn_key=[rank]).generate_state(1, np.uint64)[0])
