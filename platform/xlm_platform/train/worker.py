"""One rank's part of a run: load or make the model, then feed the loop. Ray Train calls this; tests do too."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from xlm_models.batch import Batch
from xlm_models.hardware import Execution
from xlm_models.heads import Model
from xlm_models.inference import Pretrained
from xlm_models.step import Step, as_tensor
from xlm_platform.evaluate.quick import QuickMeasures
from xlm_platform.stream.batches import Stream
from xlm_platform.train.checkpoint import MODEL, OPTIMIZER, Checkpoint, Record
from xlm_platform.train.events import Event, Measured, Notice, Scores, Validated
from xlm_platform.train.loop import Intervals, train_loop
from xlm_platform.train.pretrained import load_model
from xlm_platform.train.run import Run
from xlm_platform.train.start import inherited, new_model
from xlm_platform.train.tensors import read_model, read_tensors, tensor_files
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
) -> Generator[Event, None, None]:
    settings, plan, checkpoints = run.job.train, run.plan, run.checkpoints
    start, stream, watch = resume.record.step if resume else 0, run.stream(rank, ranks), run.watch(resume)
    with ThreadPoolExecutor(1) as thread:
        batches = _prefetch(thread, source(stream, start), device)
        step, doing = _first_state(run, resume, device, ranks)
        yield Notice(
            f"{doing}: {run.config.parameters / 1e6:,.1f}M parameters "
            f"on {ranks} × {device.type}, in {step.precision}, up to {step.micro_batch} rows a pass"
        )

        def save(done: int, scores: Scores, rate: float) -> str:
            if rank != 0:
                return ""
            files = chain(
                run.corpus.vocabulary.read(run.cache).items(),
                tensor_files(MODEL, step.model.state_dict()),
                tensor_files(OPTIMIZER, step.state_dict()),
            )
            standing = (scores, watch.loss(scores), watch.stale, watch.patience > 0)
            folder = checkpoints.write(Record(done, run.config, plan, run.corpus.digest, *standing, rate, {}), files)
            checkpoints.prune(done, settings.keep_checkpoints)
            return folder.name

        every = Intervals(settings.log_every, settings.valid_every, settings.checkpoint_every)
        validate = partial(Validation(stream, settings.valid_tokens), step.model, step.micro_batch, step.precision)
        events = train_loop(step, batches, plan, every, validate, save, watch, start, rank)
        yield from _with_measures(events, run, step, quick, start) if quick and rank == 0 else events


def _with_measures(events: Iterator[Event], run: Run, step: Step, quick: QuickMeasures, start: int) -> Iterator[Event]:
    """The loop's clock stands still while it waits at a validation."""
    tokenizer, every = run.corpus.vocabulary.tokenizer(run.cache), run.job.evaluate.every or 1

    def measured(done: int) -> Measured:
        with torch.compiler.set_stance("force_eager"):
            measures = quick(Pretrained(step.model, tokenizer))
        step.model.train()
        return Measured(done, measures)

    def due(done: int) -> bool:
        return done in quick.steps if quick.steps else done % every == 0 or done == run.plan.end

    if run.weights and not start and not quick.steps:
        if run.job.vocab.trim or run.job.vocab.extend:
            yield Measured(0, quick(load_model(run.weights, step.model.device)), before=True)
        yield measured(0)
    for event in events:
        yield event
        if isinstance(event, Validated) and due(event.step):
            yield measured(event.step)


def _first_state(run: Run, resume: Checkpoint | None, device: torch.device, ranks: int) -> tuple[Step, str]:
    if resume:
        model, state, doing = (
            read_model(resume),
            read_tensors(resume, OPTIMIZER),
            f"Resuming at step {resume.record.step:,}",
        )
    elif run.weights:
        model, state = inherited(run, run.weights)
        doing = f"Going on from {run.weights}, with {'its' if state else 'a new'} optimizer"
    else:
        model, state, doing = new_model(run), {}, "Training"
    step = make_step(run, model.to(device), ranks)
    step.load_state_dict(state)
    return step, doing


def make_step(run: Run, model: Model, ranks: int = 1) -> Step:
    train, plan = run.job.train, run.plan
    execution = Execution(train.micro_batch, train.precision, train.compile, train.activation_checkpointing)
    return Step(
        model, run.optimizer, execution, -(-max(plan.batch_sizes) // ranks), plan.seq_len, plan.highest_target_rate
    )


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
