"""One rank's part of a run: load or make the model, then feed the loop. Ray Train calls this; tests do too."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from xlm_models.batch import Batch
from xlm_models.step import as_tensor
from xlm_platform.evaluate.during_training import QuickMeasures
from xlm_platform.models.checkpoint import Checkpoint, Record
from xlm_platform.scores.validation import Scores
from xlm_platform.stream.batches import Stream
from xlm_platform.stream.buffers import prefetched_steps
from xlm_platform.train.events import Event, Notice
from xlm_platform.train.planning.run import Run
from xlm_platform.train.worker.initial_state import first_step
from xlm_platform.train.worker.loop import Diverged, Intervals, train_loop, validated
from xlm_platform.train.worker.measurer import Measurer
from xlm_platform.train.worker.saver import Saver
from xlm_platform.train.worker.validate import Validation


def work(
    run: Run,
    resume: Checkpoint | None,
    device: torch.device,
    rank: int = 0,
    ranks: int = 1,
    source: Callable[[Stream, int], Iterator[Batch[np.ndarray]]] = Stream.batches,
    quick: QuickMeasures | None = None,
    interrupted: Callable[[], bool] = lambda: False,
) -> Generator[Event, None, None]:
    settings, stream, watch = run.job.train, run.stream(rank, ranks), run.watch(resume)
    start = resume.record.step if resume else 0
    every = Intervals(settings.log_every, settings.valid_every, settings.checkpoint_every, run.early_validations)
    with ThreadPoolExecutor(1) as fetching, ThreadPoolExecutor(1) as writing:
        batches = _prefetch(fetching, source(stream, start), device, prefetched_steps(run.plan, ranks))
        step, doing = first_step(run, resume, device, rank, ranks)
        where = f"{'sharded over' if run.is_sharded(ranks) else 'on'} {ranks} × {device.type}"
        yield Notice(
            f"{doing}: {run.config.parameters / 1e6:,.1f}M parameters {where}, "
            f"in {step.precision}, up to {step.micro_batch} rows a pass"
        )
        validation = Validation(stream, settings.valid_tokens)
        save = Saver(run, step, watch, rank, writing, resume)
        measurer = Measurer(run, step, rank, quick)

        def validate() -> Scores:
            return validation(step.whole_model(), step.micro_batch, step.precision)

        def measure(done: int) -> Iterator[Event]:
            if measurer.is_due(done):
                yield from save.finished(wait=True)
                yield from measurer.measure(done)

        def catch_up(record: Record) -> Iterator[Event]:
            """Finish the step that was saved last, if it was cut off while it was validated or measured."""
            if record.awaits_validation:
                scores = yield from validated(validate, start)
                watch.see(scores, is_a_round=start not in every.early_valid)
                save(start, scores, record.tokens_per_second)
            if record.awaits_validation or record.valid or start == run.plan.end:
                yield from measure(start)

        def events() -> Iterator[Event]:
            yield from catch_up(resume.record) if resume else measurer.before_training()
            if not watch.spent:
                hooks = validate, save, watch, start, rank, interrupted, save.before_validation, measure
                yield from train_loop(step, batches, run.plan, every, *hooks)

        try:
            for event in events():
                yield event
                yield from save.finished()
        except Diverged:
            save.withdraw_unvalidated()
            raise
        yield from save.finished(wait=True)


def _prefetch(
    thread: ThreadPoolExecutor, source: Iterator[Batch[np.ndarray]], device: torch.device, steps_ahead: int
) -> Iterator[Batch[Tensor]]:
    """Batches as tensors, pinned for a GPU. Fetching starts at once and stays some steps ahead."""

    def fetch() -> Batch[Tensor] | None:
        if (arrays := next(source, None)) is None:
            return None
        batch = arrays.map(as_tensor)
        if device.type != "cuda":
            return batch
        with torch.cuda.device(device):
            return batch.map(Tensor.pin_memory)

    ahead = deque(thread.submit(fetch) for _ in range(steps_ahead))

    def take() -> Batch[Tensor] | None:
        ahead.append(thread.submit(fetch))
        return ahead.popleft().result()

    return iter(take, None)
