"""The training loop: batches in, events out. It knows nothing of Ray, MLflow or storage."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from xlm_models.batch import Batch
from xlm_models.errors import UserError
from xlm_models.step import Step, StepResult
from xlm_platform.train.events import Event, Notice, Progress, Saved, Scores, Validated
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
    save: Callable[[int, Scores, float], str],
    watch: Watch,
    start: int = 0,
    rank: int = 0,
) -> Iterator[Event]:
    """Train from `start` to the plan's end, or until patience is spent. `save` takes a step, scores and a rate."""
    meter = Meter()
    for number, batch in enumerate(batches, start):
        lr = plan.lr(number)
        result = step(batch, lr, dropout_seed(plan.seed, number, rank))
        meter.add(result, round(plan.batch_size(number) * _mean_length(batch)), batch.objective)

        done = number + 1
        last = done == plan.end
        log, valid, checkpoint = (last or done % n == 0 for n in (every.log, every.valid, every.checkpoint))
        if not (log or valid or checkpoint):
            continue  # Nothing above waits for the device.
        yield (progress := meter.read(done, lr))
        if (skipped := int(result.skipped_in_a_row)) >= MOST_SKIPPED_IN_A_ROW:
            raise Diverged(done)
        with meter.paused():
            scores = validate() if valid else {}
            if not all(math.isfinite(score.loss) for own in scores.values() for score in own.values()):
                raise Diverged(done)
            if scores:
                yield Validated(done, scores)
            # While steps are being skipped the weights are suspect, and must not push good checkpoints out.
            best = not skipped and watch.see(scores)
            if last or best or watch.spent or (checkpoint and not skipped):
                yield Saved(done, save(done, scores, progress.tokens_per_second_overall))
        if watch.spent and not last:
            yield Notice(f"Stopping early: the validation loss has not improved in {watch.stale} rounds.")
            return


def _mean_length(batch: Batch[Tensor]) -> float:
    """Of what the model works on."""
    return (
        batch.real.sum().item() / len(batch.real) if batch.packed and batch.real is not None else batch.tokens.shape[1]
    )


def dropout_seed(seed: int, step: int, rank: int) -> int:
    return int(np.random.SeedSequence([seed, step], spawn_key=[rank]).generate_state(1, np.uint64)[0])


class Meter:
    """Means and throughput between reports. The clock includes waiting for data, and leaves out the first step."""

    def __init__(self) -> None:
        self.results: list[StepResult] = []
        self.objectives: list[str] = []
        self.since = time.perf_counter()
        self.tokens = self.all_tokens = 0
        self.all_seconds = self.first_rate = 0.0

    def add(self, result: StepResult, tokens: int, objective: str) -> None:
        self.results.append(result)
        self.objectives.append(objective)
        self.tokens += tokens
        if not self.first_rate:  # The first step starts the stream and compiles the model.
            result.loss.item()
            self.first_rate = tokens / (time.perf_counter() - self.since)
            self.since, self.tokens = time.perf_counter(), 0

    def read(self, step: int, lr: float) -> Progress:
        values = torch.stack([torch.stack([result.loss, result.grad_norm]) for result in self.results]).cpu()
        counted, objectives = values.isfinite().all(1).numpy(), np.array(self.objectives)  # The others were skipped.
        loss, grad_norm = values[counted].mean(0).tolist()
        losses = {
            str(name): values[counted & (objectives == name), 0].mean().item()
            for name in np.unique(objectives[counted])
        }
        seconds = time.perf_counter() - self.since
        self.all_tokens += self.tokens
        self.all_seconds += seconds
        rates = (self.tokens / seconds, self.all_tokens / self.all_seconds) if self.tokens else (self.first_rate,) * 2
        self.results, self.objectives, self.tokens, self.since = [], [], 0, self.since + seconds
        return Progress(step, loss, lr, grad_norm, *rates, losses)

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.since += time.perf_counter() - start
