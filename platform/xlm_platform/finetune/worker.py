"""One rank's part of fine-tuning: each trial in turn, through pretraining's step and loop."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import distributed, nn

from xlm_models import hardware
from xlm_models.batch import IGNORED, in_groups
from xlm_models.config import OptimizerConfig
from xlm_models.encoder import Encoder
from xlm_models.errors import UserError
from xlm_models.step import Step, as_tensor
from xlm_models.tasks import TaskModel, task_loss
from xlm_models.tokenizers import Tokenizer
from xlm_platform.evaluate.foreign import ForeignModel
from xlm_platform.evaluate.metrics import Labels, measure, only_answer
from xlm_platform.evaluate.task_data import Dataset, Split
from xlm_platform.finetune.results import Outcome, Started, Trial
from xlm_platform.finetune.rows import Row, batch_of, shuffled, task_rows
from xlm_platform.lease import Lease
from xlm_platform.schedule import Schedule
from xlm_platform.stream.plan import lanes_of
from xlm_platform.task_job import FinetuneJob, TaskTrain
from xlm_platform.train.checkpoint import MODEL, Checkpoints, Record
from xlm_platform.train.events import Event, Notice, Score, Scores
from xlm_platform.train.loop import Intervals, train_loop
from xlm_platform.train.pretrained import load_any
from xlm_platform.train.stopping import Watch
from xlm_platform.train.tensors import tensor_files


@dataclass(frozen=True)
class Course:
    """A linear warm-up over a tenth of the steps, and a linear decay."""

    seed: int
    end: int
    rows: int
    schedule: Schedule

    @classmethod
    def of(cls, settings: TaskTrain, seed: int, epoch: int, width: int) -> "Course":
        end = settings.steps or math.ceil(settings.epochs * epoch)
        peak = settings.lr or min(5e-4, 2e-5 * (768 / width) ** 1.5)
        return cls(seed, end, settings.batch_size, Schedule([-1, math.ceil(end / 10) - 1, end], [0, peak, 0]))

    def lr(self, step: int) -> float:
        return self.schedule.at(step)

    def batch_size(self, step: int) -> int:
        return self.rows


class UsedRows:
    """Leaves only the embedding rows of the training set in the model. With no decay, the others would never move."""

    def __init__(self, model: TaskModel, rows: Sequence[Row], pad: int) -> None:
        self.new_ids = None
        if isinstance(model.encoder, Encoder):
            self.embeddings = model.encoder.embeddings
            used = np.unique(np.concatenate([[pad], *(row.tokens for row in rows)]))
            self.table, self.used = self.embeddings.tokens.data, torch.tensor(used, device=model.device)
            self.embeddings.tokens = nn.Parameter(self.table[self.used])
            self.new_ids = np.searchsorted(used, np.arange(len(self.table)))

    @contextmanager
    def whole(self) -> Iterator[None]:
        if self.new_ids is None:
            yield
            return
        trained = self.embeddings.tokens
        self.embeddings.tokens = nn.Parameter(self.table.index_copy_(0, self.used, trained.data), requires_grad=False)
        yield
        self.embeddings.tokens = trained


def work(
    job: FinetuneJob,
    dataset: Dataset,
    trials: Sequence[Trial],
    device: torch.device,
    rank: int = 0,
    ranks: int = 1,
    lease: Lease | None = None,
) -> Iterator[Event | Started | Outcome]:
    for trial in trials:
        yield from _fine_tune(job, dataset, trial, device, rank, ranks, lease)


def _fine_tune(
    job: FinetuneJob, dataset: Dataset, trial: Trial, device: torch.device, rank: int, ranks: int, lease: Lease | None
) -> Iterator[Event | Started | Outcome]:
    settings, task = job.train, dataset.task
    model, tokenizer = _new_model(job, dataset, trial, device)
    pad, seq_len = tokenizer.ids.pad, min(settings.seq_len, model.config.max_len)
    train, dev, test = (
        {code: task_rows(split[code], code, task, tokenizer, model.config, seq_len) for code in codes}
        for split, codes in [(dataset.train, trial.train), (dataset.dev, trial.train), (dataset.test, trial.test)]
    )
    epoch = math.ceil(sum(map(len, train.values())) / settings.batch_size)
    course = Course.of(settings, trial.seed, epoch, model.config.width)
    used, lanes = UsedRows(model, [*itertools.chain(*train.values())], pad), lanes_of(rank, ranks, settings.batch_size)
    step = _make_step(model, settings, ranks, seq_len)
    best: dict[str, torch.Tensor] = {}
    chosen, watch = Record(0, model.config, None, "", {}, None, 0, False, 0.0, {}), Watch(by_accuracy=True)

    def predictions(split: Split, rows: dict[str, list[Row]]) -> dict[str, tuple[float, Labels, Labels]]:
        """Each language's loss, true labels and predicted ones."""
        with used.whole():
            found = {code: predict(step, own, pad, rank, ranks) for code, own in rows.items()}
        return {code: (loss, [one.labels for one in split[code]], guessed) for code, (loss, guessed) in found.items()}

    def validate() -> Scores:
        scores = {
            code: Score(loss, measure(task, true, guessed)[dataset.metric], 0.0, len(true))
            for code, (loss, true, guessed) in predictions(dataset.dev, dev).items()
        }
        return {"dev": scores}

    def save(done: int, scores: Scores, rate: float) -> None:
        nonlocal chosen
        if not best or (watch.loss(scores) or 0.0) < (chosen.valid_loss or 0.0):
            best.update({name: value.to("cpu", copy=True) for name, value in model.state_dict().items()})
            chosen = replace(chosen, step=done, valid=scores, valid_loss=watch.loss(scores))
        chosen = replace(chosen, tokens_per_second=rate)

    yield Started(trial, course.end)
    yield Notice(f"{trial.name}: {course.end:,} steps on {', '.join(trial.train)}, on {ranks} × {device.type}")
    rows = itertools.islice(shuffled(train, settings.batch_size, trial.seed), course.end)
    batches = (batch_of(own[lanes], pad, used.new_ids).map(as_tensor) for own in rows)
    every = Intervals(settings.log_every, settings.valid_every or epoch, course.end)
    yield from train_loop(step, batches, course, every, validate, save, watch, rank=rank)

    model.load_state_dict(best)
    tested = {code: own[1:] for code, own in predictions(dataset.test, test).items()}
    if rank == 0 and trial.model == job.model.origin and isinstance(model.encoder, Encoder):
        if lease:
            lease.check()
        with used.whole():
            files = itertools.chain(tokenizer.files.items(), tensor_files(MODEL, model.state_dict()))
            Checkpoints.of(job.folder / trial.name).replace_with(chosen, files)
    collapsed = {code: label for code, both in tested.items() if (label := only_answer(*both))}
    results = {code: measure(task, *both) for code, both in tested.items()}
    yield Outcome(trial, chosen.step, -(chosen.valid_loss or 0.0), results, collapsed, chosen.tokens_per_second)


def _make_step(model: TaskModel, settings: TaskTrain, ranks: int, seq_len: int) -> Step:
    optimizer = OptimizerConfig(
        weight_decay=settings.weight_decay, clip_norm=settings.clip_norm, decay_embeddings=False
    )
    execution = hardware.Execution(settings.micro_batch, settings.precision, False, settings.activation_checkpointing)
    return Step(model, optimizer, execution, -(-settings.batch_size // ranks), seq_len)


def _new_model(job: FinetuneJob, dataset: Dataset, trial: Trial, device: torch.device) -> tuple[TaskModel, Tokenizer]:
    loaded = load_any(trial.weights, device)
    if loaded.model.config.causal:
        raise UserError(f"{trial.model} was trained with CLM alone, so its first token sees nothing. Use one with MLM.")
    if isinstance(loaded.model, ForeignModel):
        return loaded.model.for_task(dataset.task, trial.seed, job.model.dropout).to(device), loaded.tokenizer
    return TaskModel.on(loaded.model, dataset.task, trial.seed, job.model.dropout).to(device), loaded.tokenizer


@torch.no_grad()
def predict(step: Step, rows: Sequence[Row], pad: int, rank: int = 0, ranks: int = 1) -> tuple[float, list[list[str]]]:
    """The mean loss, and each example's labels. The ranks share the work, and all get the result."""
    model = step.model.eval()
    assert isinstance(model, TaskModel)
    task, found, loss = model.task, {}, 0.0
    for group in itertools.islice(in_groups([len(row.tokens) for row in rows], step.pass_tokens), rank, None, ranks):
        batch = batch_of([rows[index] for index in group], pad).map(lambda part: as_tensor(part).to(model.device))
        with hardware.autocast(model.device, step.precision):
            logits = model.logits(batch).float()
        loss += task_loss(task, logits, batch.labels).item()
        for index, own in zip(
            group, (logits[..., 0] if task.kind == "regression" else logits.argmax(-1)).tolist(), strict=True
        ):
            found[index] = [
                str(x) if task.kind == "regression" else task.labels[x] for x in own[: len(rows[index].positions)]
            ]
    model.train()
    shares = [(loss, found)] * ranks
    if ranks > 1:
        distributed.all_gather_object(shares, (loss, found))
    labels: list[list[str]] = [[] for _ in range(rows[-1].example + 1)]
    for index, own in sorted(item for _, share in shares for item in share.items()):
        labels[rows[index].example] += own
    return sum(own for own, _ in shares) / max(1, sum(x != IGNORED for row in rows for x in row.labels)), labels
