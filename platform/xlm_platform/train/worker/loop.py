"""The training loop: batches in, events out. It knows nothing of Ray, MLflow or storage."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from xlm_models.batch import Batch
from xlm_models.errors import UserError
from xlm_models.step import Step
from xlm_platform.scores.validation import Scores
from xlm_platform.train.events import Busy, Event, Notice, Validated
from xlm_platform.train.planning.early_stopping import EarlyStopping
from xlm_platform.train.worker.throughput import ThroughputMeter

MOST_SKIPPED_IN_A_ROW = 10


class Diverged(UserError):
    @classmethod
    def at(cls, step: int) -> "Diverged":
        return cls(
            f"Training diverged: by step {step:,} the loss or its gradient was no longer finite. "
            "The last good checkpoint is kept. Start again under another name, with a lower train.lr."
        )


@dataclass(frozen=True)
class Intervals:
    log: int
    valid: int
    checkpoint: int
    early_valid: frozenset[int] = frozenset()  # More steps to validate, which use up no patience.


class StepPlan(Protocol):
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
    plan: StepPlan,
    every: Intervals,
    validate: Callable[[], Scores],
    save: Callable[[int, Scores, float], None],
    watch: EarlyStopping,
    start: int = 0,
    rank: int = 0,
    interrupted: Callable[[], bool] = lambda: False,
    save_first: Callable[[int, float], None] = lambda step, rate: None,
    measure: Callable[[int], Iterable[Event]] = lambda step: (),
) -> Iterator[Event]:
    """Train from `start` until the plan ends, patience is spent, or all ranks hear that they are interrupted.

    `save` takes a step, its scores and the rate so far. A step that is both saved and validated first goes to
    `save_first`, since validating can take minutes. `measure` comes last, once the step is saved.
    """
    meter, due = ThroughputMeter(step), _Due(every, plan.end)
    for number, batch in enumerate(meter.waiting_for(batches), start):
        lr, rows, done = plan.lr(number), plan.batch_size(number), number + 1
        result = step(batch, lr, dropout_seed(plan.seed, number, rank), rows)
        meter.add(result, batch, rows)
        if not due.anything(done, due.leaving or interrupted()):
            continue  # Nothing above waits for the device.

        yield (progress := meter.read(done, lr))
        if (skipped := int(result.skipped_in_a_row)) >= MOST_SKIPPED_IN_A_ROW:
            raise Diverged.at(done)
        # While steps are being skipped the weights are suspect, so a checkpoint waits for a clean step or a validation.
        saving = done == plan.end or (due.checkpoint and not skipped)
        scores: Scores = {}
        if due.validation:
            if saving:
                with meter.timing("saving"):
                    save_first(done, progress.tokens_per_second_overall)
            with meter.timing("validating"):
                scores = yield from validated(validate, done)
        is_best = watch.see(scores, is_a_round=done not in every.early_valid)
        if saving or is_best or watch.spent:
            with meter.timing("saving"):
                save(done, scores, progress.tokens_per_second_overall)
            due.checkpoint = False
        if due.validation and not due.leaving:
            with meter.timing("validating"):
                yield from measure(done)
        if watch.spent and done < plan.end:
            yield Notice(f"Stopping early: the validation loss has not improved in {watch.stale} rounds.")
        if watch.spent or (due.leaving and not due.checkpoint):
            return


def validated(validate: Callable[[], Scores], done: int) -> Generator[Event, None, Scores]:
    yield Busy(f"step {done:,}: validating")
    scores = validate()
    if not all(math.isfinite(score.loss) for of_objective in scores.values() for score in of_objective.values()):
        raise Diverged.at(done)
    if scores:
        yield Validated(done, scores)
    return scores


@dataclass
class _Due:
    """What is to be done after a step. A checkpoint stays due until it is made."""

    every: Intervals
    end: int
    validation: bool = False
    checkpoint: bool = False
    leaving: bool = False

    def anything(self, done: int, leaving: bool) -> bool:
        self.leaving = leaving
        self.validation = done == self.end or done % self.every.valid == 0 or done in self.every.early_valid
        self.checkpoint |= leaving or done % self.every.checkpoint == 0
        return self.validation or self.checkpoint or done % self.every.log == 0


def dropout_seed(seed: int, step: int, rank: int) -> int:
    return int(np.random.SeedSequence([seed, step], spawn_key=[rank]).generate_state(1, np.uint64)[0])
