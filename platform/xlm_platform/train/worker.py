"""One rank's part of a run: load or make the model, then feed the loop. Ray Train calls this; tests do too."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from xlm_models.batch import Batch
from xlm_models.hardware import autocast
from xlm_models.inference import Pretrained
from xlm_models.step import Step, as_tensor
from xlm_platform.evaluate.quick import QuickMeasures
from xlm_platform.stream.batches import Stream
from xlm_platform.train.checkpoint import Checkpoint
from xlm_platform.train.events import Event, Measured, Notice, Scores, Validated
from xlm_platform.train.loop import Intervals, train_loop
from xlm_platform.train.pretrained import load_model
from xlm_platform.train.run import Run
from xlm_platform.train.saver import Saver
from xlm_platform.train.start import first_step
from xlm_platform.train.validate import Validation

PREFETCHED_STEPS = 8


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
    with ThreadPoolExecutor(1) as fetching, ThreadPoolExecutor(1) as writing:
        batches = _prefetch(fetching, source(stream, start), device)
        step, doing = first_step(run, resume, device, rank, ranks)
        where = f"{'sharded over' if run.is_sharded(ranks) else 'on'} {ranks} × {device.type}"
        yield Notice(
            f"{doing}: {run.config.parameters / 1e6:,.1f}M parameters {where}, "
            f"in {step.precision}, up to {step.micro_batch} rows a pass"
        )
        validation, save = Validation(stream, settings.valid_tokens), Saver(run, step, watch, rank, writing)

        def validate() -> Scores:
            return validation(step.whole_model(), step.micro_batch, step.precision)

        every = Intervals(settings.log_every, settings.valid_every, settings.checkpoint_every)
        events = train_loop(step, batches, run.plan, every, validate, save, watch, start, rank, interrupted)
        for event in _with_measures(events, run, step, quick, start, rank) if quick else events:
            yield event
            yield from save.finished()
        yield from save.finished(wait=True)


def _with_measures(
    events: Iterator[Event], run: Run, step: Step, quick: QuickMeasures, start: int, rank: int
) -> Iterator[Event]:
    """Rank 0 takes them. The loop's clock stands still while it waits at a validation."""
    every = run.job.evaluate.every or 1

    def measured(done: int) -> Iterator[Measured]:
        model = step.whole_model()
        if rank == 0:
            precision = step.precision if model is not step.model else "fp32"
            with torch.compiler.set_stance("force_eager"), autocast(model.device, precision):
                measures = quick(Pretrained(model, run.corpus.vocabulary.tokenizer(run.cache)))
            model.train()
            yield Measured(done, measures)

    def due(done: int) -> bool:
        return done in quick.steps if quick.steps else done % every == 0 or done == run.plan.end

    if run.weights and not start and not quick.steps:
        if rank == 0 and (run.job.vocab.trim or run.job.vocab.extend):
            yield Measured(0, quick(load_model(run.weights, step.model.device)), before=True)
        yield from measured(0)
    for event in events:
        yield event
        if isinstance(event, Validated) and due(event.step):
            yield from measured(event.step)


def _prefetch(
    thread: ThreadPoolExecutor, source: Iterator[Batch[np.ndarray]], device: torch.device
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

    ahead = deque(thread.submit(fetch) for _ in range(PREFETCHED_STEPS))

    def take() -> Batch[Tensor] | None:
        ahead.append(thread.submit(fetch))
        return ahead.popleft().result()

    return iter(take, None)
