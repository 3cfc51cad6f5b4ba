"""One rank's part of fine-tuning: each trial in turn, through pretraining's step and loop."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from xlm_models import hardware
from xlm_models.config import OptimizerConfig
from xlm_models.errors import UserError
from xlm_models.losses import HeadLoss
from xlm_models.step import Step, as_tensor
from xlm_models.tasks import TaskModel
from xlm_models.tokenizers import Tokenizer
from xlm_platform.finetune.batches import TASK, Row, batch_of, shuffled, task_rows
from xlm_platform.finetune.keeper import Keeper
from xlm_platform.finetune.predict import predict
from xlm_platform.finetune.records import fixed_settings
from xlm_platform.finetune.results import Outcome, Started, TaskTrial
from xlm_platform.finetune.used_embeddings import UsedEmbeddings
from xlm_platform.models.load import load_model
from xlm_platform.models.transformers_model import ForeignModel, ForeignTaskModel
from xlm_platform.scores.validation import Score, Scores
from xlm_platform.scores.version import SCORING_VERSION
from xlm_platform.settings.finetuning import FinetuneJob, TaskTrain
from xlm_platform.storage.cache import key_of
from xlm_platform.storage.lease import Lease
from xlm_platform.stream.plan import lanes_of
from xlm_platform.stream.schedule import Schedule
from xlm_platform.tasks.dataset import Dataset, Split
from xlm_platform.tasks.metrics import Labels, measure, only_answer, sample_of_predictions
from xlm_platform.train.events import Event, Notice, Validated
from xlm_platform.train.planning.early_stopping import EarlyStopping
from xlm_platform.train.worker.loop import Intervals, train_loop


@dataclass(frozen=True)
class TaskPlan:
    """A linear warm-up over a tenth of the steps, and a linear decay."""

    seed: int
    end: int
    rows: int
    schedule: Schedule

    @classmethod
    def of(cls, settings: TaskTrain, seed: int, epoch: int, width: int) -> "TaskPlan":
        end = settings.steps or math.ceil(settings.epochs * epoch)
        peak = settings.lr or min(5e-4, 2e-5 * (768 / width) ** 1.5)
        return cls(seed, end, settings.batch_size, Schedule([-1, math.ceil(end / 10) - 1, end], [0, peak, 0]))

    def lr(self, step: int) -> float:
        return self.schedule.at(step)

    def batch_size(self, step: int) -> int:
        return self.rows


@dataclass(frozen=True)
class Rank:
    device: torch.device
    rank: int = 0
    ranks: int = 1
    interrupted: Callable[[], bool] = lambda: False


def work(
    job: FinetuneJob, dataset: Dataset, trials: Sequence[TaskTrial], here: Rank, lease: Lease | None = None
) -> Iterator[Event | Started | Outcome]:
    """Rank 0 stores each outcome."""
    settings = fixed_settings(job, dataset)
    for trial in trials:
        tuning = _Tuning(job, dataset, trial, here, key_of(settings, trial.identity), lease)
        yield from tuning.train()
        if tuning.done < tuning.course.end:
            return
        tuning.keeper.conclude(outcome := tuning.finish())
        del tuning  # Or two models would be on the device at once.
        yield outcome


class _Tuning:
    """One trial."""

    def __init__(
        self, job: FinetuneJob, dataset: Dataset, trial: TaskTrial, here: Rank, digest: str, lease: Lease | None
    ) -> None:
        self.job, self.dataset, self.trial, self.here = job, dataset, trial, here
        self.model, self.tokenizer = _new_model(job, dataset, trial, here.device)
        self.seq_len = min(job.train.seq_len, self.model.config.max_len)
        self.rows = [row for own in self._rows(dataset.train, trial.train).values() for row in own]
        self.dev = self._rows(dataset.dev, trial.train)
        self.epoch = math.ceil(len(self.rows) / job.train.batch_size)
        self.course = TaskPlan.of(job.train, trial.seed, self.epoch, self.model.config.width)
        self.used = UsedEmbeddings(self.model, self.rows, self.tokenizer.ids.pad)
        self.step = _make_step(self.model, job.train, here.ranks, self.seq_len)
        self.keeper = Keeper(self.step, job.folder / trial.name, digest, here.rank == 0, lease)
        untested = self.keeper.resume_untested(self.used.narrowed)
        self.is_stored = untested is not None
        self.done = self.course.end if untested else self.keeper.resume()
        self.rate = untested.tokens_per_second if untested else 0.0

    def train(self) -> Iterator[Event | Started]:
        """To the end, or until it is interrupted."""
        settings, trial, course, here, start = self.job.train, self.trial, self.course, self.here, self.done
        yield Started(trial, course.end)
        if self.is_stored:
            yield Notice(f"{trial.name} is trained and stored, so only its test is left.")
            return
        if self.keeper.passed_over:
            yield Notice(f"{trial.name} starts anew: its checkpoint {self.keeper.passed_over}.")
        yield Notice(
            f"{trial.name}: {f'resuming at step {start:,} of ' if start else ''}{course.end:,} steps "
            f"on {', '.join(trial.train)}, on {here.ranks} × {here.device.type}"
        )
        lanes = lanes_of(here.rank, here.ranks, settings.batch_size)
        rows = itertools.islice(shuffled(self.rows, settings.batch_size, trial.seed), start, course.end)
        batches = (batch_of(own[lanes], self.tokenizer.ids.pad, self.used.new_ids).map(as_tensor) for own in rows)
        every = Intervals(settings.log_every, settings.valid_every or self.epoch, settings.checkpoint_every)
        never_better = EarlyStopping(best=-math.inf)  # The keeper holds the best weights, so they need no checkpoint.
        hooks = self._validate, self._save, never_better
        for event in train_loop(self.step, batches, course, every, *hooks, start, here.rank, here.interrupted):
            if isinstance(event, Validated):
                self.keeper.see(event.step, event.scores)
            yield event

    def finish(self) -> Outcome:
        """Store the weights that were best on dev, unless they are a baseline's, and only then test them."""
        best = self.keeper.go_back_to_best()
        if self.trial.model == self.job.model.origin and not self.is_stored:
            files = self.model.files if isinstance(self.model, ForeignTaskModel) else self.tokenizer.files
            with self.used.whole():
                self.keeper.store_model(best, files, self.rate)
        split = self.dataset.test
        tested = self._predictions(split, self._rows(split, self.trial.test))
        results = {code: measure(self.dataset.task, true, guessed) for code, (_, true, guessed) in tested.items()}
        collapsed = {
            code: label for code, (_, true, guessed) in tested.items() if (label := only_answer(true, guessed))
        }
        samples = {
            code: sample_of_predictions(self.dataset.task, self.dataset.metric, true, guessed)
            for code, (_, true, guessed) in tested.items()
        }
        return Outcome(self.trial, best.step, best.dev, results, collapsed, self.rate, samples, SCORING_VERSION)

    def _validate(self) -> Scores:
        task, metric, found = self.dataset.task, self.dataset.metric, self._predictions(self.dataset.dev, self.dev)
        return {
            "dev": {
                code: Score(loss, measure(task, true, guessed)[metric], 0.0, len(true))
                for code, (loss, true, guessed) in found.items()
            }
        }

    def _save(self, done: int, _: Scores, rate: float) -> None:
        self.done, self.rate = done, rate
        if done < self.course.end:
            self.keeper.save(done, rate)

    def _rows(self, split: Split, codes: Sequence[str]) -> dict[str, list[Row]]:
        task, config = self.dataset.task, self.model.config
        return {code: task_rows(split[code], code, task, self.tokenizer, config, self.seq_len) for code in codes}

    def _predictions(self, split: Split, rows: dict[str, list[Row]]) -> dict[str, tuple[float, Labels, Labels]]:
        """Each language's loss, true labels and predicted ones."""
        pad, here = self.tokenizer.ids.pad, self.here
        with self.used.whole():
            found = {code: predict(self.step, own, pad, here.rank, here.ranks) for code, own in rows.items()}
        return {code: (loss, [one.labels for one in split[code]], guessed) for code, (loss, guessed) in found.items()}


def _make_step(model: TaskModel, settings: TaskTrain, ranks: int, seq_len: int) -> Step:
    optimizer = OptimizerConfig(
        weight_decay=settings.weight_decay, clip_norm=settings.clip_norm, decay_embeddings=False
    )
    execution = hardware.Execution(settings.micro_batch, settings.precision, False, settings.activation_checkpointing)
    return Step(model, {TASK: HeadLoss()}, optimizer, execution, -(-settings.batch_size // ranks), seq_len)


def _new_model(
    job: FinetuneJob, dataset: Dataset, trial: TaskTrial, device: torch.device
) -> tuple[TaskModel, Tokenizer]:
    loaded = load_model(trial.weights, device)
    if loaded.model.config.causal:
        raise UserError(f"{trial.model} was trained with CLM alone, so its first token sees nothing. Use one with MLM.")
    if isinstance(loaded.model, ForeignModel):
        return loaded.model.for_task(dataset.task, trial.seed, job.model.dropout).to(device), loaded.tokenizer
    return TaskModel.on(loaded.model, dataset.task, trial.seed, job.model.dropout).to(device), loaded.tokenizer
