"""One rank's part of a run: load or make the model, then feed the loop. Ray Train calls this; tests do too."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from xlm_models.hardware import Execution
from xlm_models.heads import MaskedLM
from xlm_models.objectives import Batch
from xlm_models.step import Step
from xlm_models.unigram import start_at_languages, start_at_unigram, unigram_p
from xlm_platform.corpus.manifest import read_counts
from xlm_platform.stream.batches import Stream
from xlm_platform.train.checkpoint import VOCABULARY, Checkpoint, Record
from xlm_platform.train.events import Event, Notice, Score
from xlm_platform.train.loop import Intervals, train_loop
from xlm_platform.train.recipe import initialisation
from xlm_platform.train.run import Run
from xlm_platform.train.tensors import MODEL, OPTIMIZER, read_model, read_tensors, tensor_files
from xlm_platform.train.validate import Validation

PREFETCHED_STEPS = 8


def work(
    run: Run,
    resume: Checkpoint | None,
    device: torch.device,
    rank: int = 0,
    ranks: int = 1,
    source: Callable[[Stream, int], Iterator[Batch[np.ndarray]]] = Stream.batches,
) -> Iterator[Event]:
    settings, plan, checkpoints = run.job.train, run.plan, run.checkpoints
    start = resume.record.step if resume else 0
    with ThreadPoolExecutor(1) as thread:
        batches = _prefetch(thread, source(Stream(run.cache, run.corpus, plan, rank, ranks), start), device)
        model = read_model(resume) if resume else new_model(run)
        step = make_step(run, model.to(device), ranks)
        if resume:
            step.load_state_dict(read_tensors(resume, OPTIMIZER))
        doing = f"Resuming at step {start:,}" if resume else "Training"
        yield Notice(
            f"{doing}: {run.config.parameters / 1e6:,.1f}M parameters "
            f"on {ranks} × {device.type}, in {step.precision}, up to {step.micro_batch} rows a pass"
        )

        def save(done: int, scores: dict[str, Score], rate: float) -> str:
            if rank != 0:
                return ""
            vocabulary = [(VOCABULARY, run.cache.read(run.corpus.vocabulary.path))]
            files = chain(
                vocabulary, tensor_files(MODEL, model.state_dict()), tensor_files(OPTIMIZER, step.state_dict())
            )
            folder = checkpoints.write(Record(done, run.config, plan, run.corpus.digest, scores, rate, {}), files)
            checkpoints.prune(done, settings.keep_checkpoints)
            return folder.name

        validation = Validation(run.cache, run.corpus, plan.seq_len, settings.valid_tokens, rank, ranks)
        every = Intervals(settings.log_every, settings.valid_every, settings.checkpoint_every)
        best_loss = best.record.valid_loss if (best := checkpoints.best(start)) else math.inf
        validate = partial(validation, model, step.micro_batch, step.precision)
        yield from train_loop(step, batches, plan, every, validate, save, start, best_loss, rank)


def new_model(run: Run) -> MaskedLM:
    model, kind = MaskedLM.initialised(run.config, run.plan.seed), initialisation(run.job)
    if kind == "normal":
        return model
    vocabulary, shares = run.corpus.vocabulary, run.plan.phases[0].shares
    counts = (read_counts(run.cache, run.corpus.languages[code].counts_path, vocabulary.size) for code in shares)
    p = torch.stack([torch.tensor(unigram_p(own, vocabulary.ids), dtype=torch.float32) for own in counts])
    if kind == "unigram":
        start_at_unigram(model, p, torch.tensor(list(shares.values())))
    else:
        start_at_languages(model, p, torch.tensor(list(shares.values())), vocabulary.ids, run.plan.seed + 1)
    return model


def make_step(run: Run, model: MaskedLM, ranks: int = 1) -> Step:
    train, plan = run.job.train, run.plan
    execution = Execution(train.micro_batch, train.precision, train.compile, train.activation_checkpointing)
    return Step(
        model, run.optimizer, execution, -(-max(plan.batch_sizes) // ranks), plan.seq_len, plan.highest_mask_rate
    )


def _prefetch(
    thread: ThreadPoolExecutor, source: Iterator[Batch[np.ndarray]], device: torch.device
) -> Iterator[Batch[Tensor]]:
    """Batches as tensors, pinned for a GPU. Fetching starts at once and stays some steps ahead."""

    def fetch() -> Batch[Tensor] | None:
        if (arrays := next(source, None)) is None:
            return None
        tensors = [torch.from_numpy(array.astype(np.int64)) for array in arrays]
        if device.type == "cuda":
            with torch.cuda.device(device):
                tensors = [tensor.pin_memory() for tensor in tensors]
        return Batch(*tensors)

    ahead = deque(thread.submit(fetch) for _ in range(PREFETCHED_STEPS))

    def take() -> Batch[Tensor] | None:
        ahead.append(thread.submit(fetch))
        return ahead.popleft().result()

    return iter(take, None)
