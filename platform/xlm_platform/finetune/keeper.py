"""What a fine-tuning keeps: its best weights so far, and what it needs to go on after a stop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, starmap

from pydantic import TypeAdapter
from torch import Tensor

from xlm_models.step import Step
from xlm_platform.finetune.earlier_names import present_names, renamed
from xlm_platform.finetune.records import OUTCOME, unfinished
from xlm_platform.finetune.results import Outcome
from xlm_platform.models.checkpoint import MODEL, OPTIMIZER, Checkpoint, Checkpoints, Record
from xlm_platform.models.tensors import on_the_host, tensor_files, whole_tensors
from xlm_platform.scores.validation import Scores, mean_of
from xlm_platform.storage.lease import Lease
from xlm_platform.storage.location import Damaged, Location, with_retries

_BEST_WEIGHTS, _BEST = "best", "validation.json"
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class BestOnDev:
    step: int
    scores: Scores  # The task's metric stands in the place of accuracy.

    @property
    def dev(self) -> float:
        return mean_of(self.scores["dev"], "accuracy")


class Keeper:
    """`digest` stands for the trial's model, data and settings: what was saved under another is not gone on from."""

    def __init__(self, step: Step, trial: Location, digest: str, writes: bool, lease: Lease | None) -> None:
        self.step, self.trial, self.digest, self.writes, self.lease = step, trial, digest, writes, lease
        self.best: BestOnDev | None = None
        self.best_weights: dict[str, Tensor] = {}
        self.passed_over = ""  # Why `resume` did not use what was saved.

    def see(self, step: int, scores: Scores) -> None:
        if self.best is None or BestOnDev(step, scores).dev > self.best.dev:
            self.best, self.best_weights = BestOnDev(step, scores), on_the_host(self.step.model.state_dict())

    def save(self, done: int, rate: float) -> None:
        groups = {
            MODEL: on_the_host(self.step.model.state_dict()) if self.writes else {},
            OPTIMIZER: self.step.state_dict(),
            _BEST_WEIGHTS: self.best_weights,
        }
        record = self._record(done, rate)
        self._write(unfinished(self.trial), record, {_BEST: TypeAdapter(BestOnDev | None).dump_json(self.best)}, groups)

    def resume(self) -> int:
        """Loads what was saved, if anything, and gives its step."""
        try:
            saved = unfinished(self.trial).load_newest(Checkpoint.verified, lambda _: None)
        except Damaged:
            saved, self.passed_over = None, "is damaged"
        if saved and saved.record.corpus_digest != self.digest:
            saved, self.passed_over = None, "is of another model, other examples or other settings"
        if not saved:
            return 0
        weights = whole_tensors(saved, MODEL)
        if (names := present_names(self.step.model, weights)) is None:
            self.passed_over = "has another kind of head than transformers' class for this task"
            return 0
        self.step.model.load_state_dict(renamed(weights, names))
        self.step.load_state_dict(renamed(whole_tensors(saved, OPTIMIZER), names))
        self.best = TypeAdapter(BestOnDev | None).validate_json(saved.read(_BEST))
        self.best_weights = renamed(whole_tensors(saved, _BEST_WEIGHTS), names)
        return saved.record.step

    def resume_untested(self, narrowed: Callable[[Weights], Weights]) -> Record | None:
        """If the trial stored its model and stopped before its outcome, take that as the best and return its record."""
        if (self.trial / OUTCOME).exists():
            return None
        try:
            stored = Checkpoints.of(self.trial).load_newest(Checkpoint.verified, lambda _: None)
        except Damaged:
            return None
        if not stored or stored.record.corpus_digest != self.digest:
            return None
        self.best = BestOnDev(stored.record.step, stored.record.valid)
        self.best_weights = narrowed(whole_tensors(stored, MODEL))
        return stored.record

    def go_back_to_best(self) -> BestOnDev:
        assert self.best is not None
        self.step.model.load_state_dict(self.best_weights)
        return self.best

    def store_model(self, best: BestOnDev, files: dict[str, bytes], rate: float) -> None:
        """`files` are all that the model needs beside its weights and the record."""
        record = replace(self._record(best.step, rate), valid=best.scores, valid_loss=-best.dev)
        self._write(Checkpoints.of(self.trial), record, files, {MODEL: self.step.model.state_dict()})

    def conclude(self, outcome: Outcome) -> None:
        self._as_writer(lambda: (self.trial / OUTCOME).write_record(outcome))
        self._as_writer(unfinished(self.trial).root.remove)

    def _record(self, step: int, rate: float) -> Record:
        """With nothing in the fields that only pretraining has."""
        return Record(step, self.step.model.config, None, self.digest, {}, None, 0, False, rate, {})

    def _write(
        self, target: Checkpoints, record: Record, files: dict[str, bytes], groups: dict[str, dict[str, Tensor]]
    ) -> None:
        self._as_writer(
            lambda: target.replace_with(record, chain(files.items(), *starmap(tensor_files, groups.items())))
        )

    def _as_writer(self, change: Callable[[], None]) -> None:
        def attempt() -> None:
            if self.lease:
                self.lease.check()
            change()

        if self.writes:
            with_retries(attempt)
