"""A run's checkpoints: which exist, whether they are whole, and which to keep.

A checkpoint is a folder of safetensors files and a vocabulary. Its record goes last and holds every file's hash,
so it exists only once it is complete. Any number of workers can read it.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import xxhash

from xlm_models.config import EncoderConfig
from xlm_models.errors import UserError
from xlm_models.tokenizers import Tokenizer, load_tokenizer
from xlm_platform.storage import Damaged, Location
from xlm_platform.stream.plan import Plan
from xlm_platform.train.events import Scores

RECORD = "checkpoint.json"
MODEL, OPTIMIZER = "model", "optimizer"  # How the names of tensor files begin.
Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class Record:
    step: int
    config: EncoderConfig
    plan: Plan | None  # Fine-tuning has none.
    corpus_digest: str
    valid: Scores  # Empty unless this step was validated.
    valid_loss: float | None  # The one that the run watches.
    stale: int  # Validations since the best.
    early_stopping: bool
    tokens_per_second: float
    files: dict[str, str]
    shards: int = 1  # How many ranks each wrote their rows of every tensor.


@dataclass(frozen=True)
class Checkpoint:
    folder: Location
    record: Record

    @classmethod
    def open(cls, folder: Location) -> "Checkpoint | None":
        record = (folder / RECORD).read_record(Record)
        return cls(folder, record) if record else None

    @property
    def config(self) -> EncoderConfig:
        return self.record.config

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(
            {name: self.read(name) for name in self.record.files if not name.endswith(".safetensors")}
        )

    def read(self, name: str) -> bytes:
        file = self.folder / name
        content = file.read() if file.exists() else b""
        if xxhash.xxh3_128_hexdigest(content) != self.record.files[name]:
            raise Damaged(f"{file} is damaged or missing.")
        return content

    def read_all(self, prefix: str) -> Iterator[bytes]:
        return (self.read(name) for name in self.record.files if name.startswith(prefix))

    def verified(self, prefix: str = "") -> "Checkpoint":
        for _ in self.read_all(prefix):
            pass
        return self


@dataclass(frozen=True)
class Checkpoints:
    root: Location

    @classmethod
    def of(cls, run: Location) -> "Checkpoints":
        return cls(run / "checkpoints")

    def any(self) -> bool:
        return any((folder / RECORD).exists() for folder in self._folders())

    def listed(self) -> list[Checkpoint]:
        """Those whose record can be read, oldest first."""
        found = []
        for folder in self._folders():
            with suppress(Damaged):
                found.append(Checkpoint.open(folder))
        return [checkpoint for checkpoint in found if checkpoint]

    def load_newest(self, load: Callable[[Checkpoint], Loaded], tell: Callable[[str], None]) -> Loaded | None:
        """`load` of the newest checkpoint that is whole, or None if none was ever finished."""
        for folder in reversed(self._folders()):
            try:
                if checkpoint := Checkpoint.open(folder):
                    return load(checkpoint)
            except Damaged as error:
                tell(f"Passing over {folder.base_name} for the checkpoint before it: {error}")
        if self.any():
            raise Damaged(f"Every checkpoint in {self.root} is damaged. Restore one, or start anew under another name.")
        return None

    def chosen(self, tell: Callable[[str], None], verify: bool = True) -> Checkpoint | None:
        """The run's model: its last checkpoint, or under early stopping its best."""
        check = (lambda checkpoint: checkpoint.verified(MODEL)) if verify else (lambda checkpoint: checkpoint)
        last = self.load_newest(check, tell)
        if last and last.record.early_stopping and (best := self.best(last.record.step)):
            try:
                return check(best)
            except Damaged as error:
                tell(f"Passing over the best checkpoint for the last: {error}")
        return last

    def folder(self, step: int) -> Location:
        return self.root / f"step-{step:09d}"

    def write_files(self, step: int, files: Iterable[tuple[str, bytes]]) -> dict[str, str]:
        """Their hashes. If the disk fills up, what was written gives its room back."""
        hashes: dict[str, str] = {}
        try:
            for name, content in files:
                (self.folder(step) / name).write(content)
                hashes[name] = xxhash.xxh3_128_hexdigest(content)
        except UserError:
            for name in hashes:
                (self.folder(step) / name).remove()
            raise
        return hashes

    def commit(self, record: Record) -> None:
        (self.folder(record.step) / RECORD).write_record(record)

    def replace_with(self, record: Record, files: Iterable[tuple[str, bytes]]) -> None:
        """The others go only once it is whole."""
        self._remove([record.step])
        self.commit(replace(record, files=self.write_files(record.step, files)))
        self._remove(step for step in self._steps() if step != record.step)

    def best(self, step: int) -> Checkpoint | None:
        """The one with the lowest validation loss, up to `step`."""
        validated = [c for c in self.listed() if c.record.valid_loss is not None and c.record.step <= step]
        return min(validated, key=lambda checkpoint: checkpoint.record.valid_loss or 0.0, default=None)

    def resumable(self, tell: Callable[[str], None]) -> Checkpoint | None:
        """The newest that is whole. Later ones are damaged or unfinished, and are removed."""
        newest = self.load_newest(Checkpoint.verified, tell)
        self._remove(step for step in self._steps() if not newest or step > newest.record.step)
        return newest

    def prune(self, step: int, keep: int, spared: Callable[[int], bool]) -> list[int]:
        """Up to `step`, keep the last `keep`, the best and the spared. Returns the steps that are left."""
        recent = [checkpoint for checkpoint in self.listed() if checkpoint.record.step <= step][-keep:]
        kept = {checkpoint.record.step for checkpoint in [*recent, self.best(step)] if checkpoint}
        self._remove(own for own in self._steps() if own <= step and own not in kept and not spared(own))
        return self._steps()

    def _remove(self, steps: Iterable[int]) -> None:
        for step in steps:
            (self.folder(step) / RECORD).remove()  # First, so that a half-removed one does not count as damaged.
            self.folder(step).remove()

    def _steps(self) -> list[int]:
        return [
            int(match[1]) for one in self.root.children() if (match := re.fullmatch(r"step-(\d{9})", one.base_name))
        ]

    def _folders(self) -> list[Location]:
        return [self.folder(step) for step in self._steps()]
