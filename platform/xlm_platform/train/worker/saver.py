"""Write checkpoints on a thread. Training stands still only while its tensors are copied."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from itertools import chain

from torch import Tensor, distributed

from xlm_models.step import Step
from xlm_platform.models.checkpoint import MODEL, OPTIMIZER, Checkpoint, Record
from xlm_platform.models.tensors import on_the_host, tensor_files
from xlm_platform.scores.validation import Scores
from xlm_platform.storage.location import with_retries
from xlm_platform.train.events import Saved
from xlm_platform.train.planning.early_stopping import EarlyStopping
from xlm_platform.train.planning.run import Run


class Saver:
    """Rank 0 writes a whole model. Of a sharded one each rank writes its rows, and rank 0 the record after them."""

    def __init__(
        self,
        run: Run,
        step: Step,
        watch: EarlyStopping,
        rank: int,
        thread: ThreadPoolExecutor,
        resume: Checkpoint | None,
    ) -> None:
        self.run, self.step, self.watch, self.rank, self.thread = run, step, watch, rank, thread
        # The thread has a group of its own, so that its messages never cross those of training.
        self.group = distributed.new_group(timeout=timedelta(hours=1), backend="gloo") if step.share.ranks > 1 else None
        self.vocabulary = run.corpus.vocabulary.read(run.cache) if rank == 0 else {}
        self.last_step = resume.record.step if resume else 0  # The last that was handed to the thread.
        self.newest = resume.record if resume else None  # The last that the thread has committed.
        self.writing: list[Future[Saved | None]] = []

    def __call__(self, done: int, scores: Scores, rate: float) -> None:
        """Save a step with its scores. If it was saved before it was validated, only its record is written again."""
        self._save(self._record(done, scores, rate))

    def before_validation(self, done: int, rate: float) -> None:
        self._save(replace(self._record(done, {}, rate), awaits_validation=True))

    def withdraw_unvalidated(self) -> None:
        """Remove the checkpoint whose validation showed that it has diverged."""
        self._wait()
        if self.rank == 0 and self.newest and self.newest.awaits_validation:
            self.run.check_lease()
            self.run.checkpoints.remove([self.newest.step])

    def finished(self, wait: bool = False) -> Iterator[Saved]:
        """Raises what stopped a write."""
        while self.writing and (wait or self.writing[0].done()):
            if saved := self.writing.pop(0).result():
                yield saved

    def _record(self, done: int, scores: Scores, rate: float) -> Record:
        return Record(
            step=done,
            config=self.run.config,
            plan=self.run.plan,
            corpus_digest=self.run.corpus.digest,
            valid=scores,
            valid_loss=self.watch.loss(scores),
            stale=self.watch.stale,
            early_stopping=self.watch.patience > 0,
            tokens_per_second=rate,
            files={},
            shards=self.step.share.ranks,
        )

    def _save(self, record: Record) -> None:
        if self.rank != self.step.share.rank:
            return
        if record.step == self.last_step:
            self.writing.append(self.thread.submit(self._write_scores, record))
            return
        self._wait()  # One copy at a time.
        copies = {MODEL: on_the_host(self.step.weights()), OPTIMIZER: on_the_host(self.step.state_dict())}
        self.writing.append(self.thread.submit(self._write, record, copies))
        self.last_step = record.step

    def _wait(self) -> None:
        for earlier in self.writing:
            earlier.result()

    def _write(self, record: Record, copies: dict[str, dict[str, Tensor]]) -> Saved | None:
        def write_files() -> dict[str, str]:
            self.run.check_lease()
            tensors = (tensor_files(prefix, own, self.rank) for prefix, own in copies.items())
            return self.run.checkpoints.write_files(record.step, chain(self.vocabulary.items(), *tensors))

        hashes = [with_retries(write_files)] * record.shards
        if self.group:
            distributed.gather_object(hashes[0], hashes if self.rank == 0 else None, group=self.group, group_dst=0)
        return self._commit(replace(record, files={name: own[name] for own in hashes for name in own}))

    def _write_scores(self, record: Record) -> Saved | None:
        if not (self.newest and self.newest.step == record.step):
            return None  # The write of its tensors has failed, and raises that.
        return self._commit(replace(record, files=self.newest.files, shards=self.newest.shards))

    def _commit(self, record: Record) -> Saved | None:
        def commit() -> None:
            self.run.check_lease()
            self.run.checkpoints.commit(record)

        if self.rank == 0:
            with_retries(commit)
        self.newest = record
        return None if record.awaits_validation else Saved(record.step, self.run.checkpoints.folder(record.step).name)
