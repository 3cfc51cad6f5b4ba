"""Write checkpoints on a thread. Training stands still only while its tensors are copied."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from itertools import chain

from torch import Tensor, distributed

from xlm_models.step import Step
from xlm_platform.storage import patiently
from xlm_platform.train.checkpoint import MODEL, OPTIMIZER, Record
from xlm_platform.train.events import Saved, Scores
from xlm_platform.train.run import Run
from xlm_platform.train.stopping import Watch
from xlm_platform.train.tensors import on_the_host, tensor_files


class Saver:
    """Rank 0 writes a whole model. Of a sharded one each rank writes its rows, and rank 0 the record after them."""

    def __init__(self, run: Run, step: Step, watch: Watch, rank: int, thread: ThreadPoolExecutor) -> None:
        self.run, self.step, self.watch, self.rank, self.thread = run, step, watch, rank, thread
        # The thread has a group of its own, so that its messages never cross those of training.
        self.group = distributed.new_group(timeout=timedelta(hours=1), backend="gloo") if step.share.ranks > 1 else None
        self.writing: list[Future[Saved]] = []

    def __call__(self, done: int, scores: Scores, rate: float) -> None:
        if self.rank != self.step.share.rank:
            return
        for earlier in self.writing:  # One copy at a time.
            earlier.result()
        run, watch = self.run, self.watch
        record = Record(
            step=done,
            config=run.config,
            plan=run.plan,
            corpus_digest=run.corpus.digest,
            valid=scores,
            valid_loss=watch.loss(scores),
            stale=watch.stale,
            early_stopping=watch.patience > 0,
            tokens_per_second=rate,
            files={},
            shards=self.step.share.ranks,
        )
        copies = {MODEL: on_the_host(self.step.weights()), OPTIMIZER: on_the_host(self.step.state_dict())}
        self.writing.append(self.thread.submit(self._write, record, copies))

    def finished(self, wait: bool = False) -> Iterator[Saved]:
        """Raises what stopped a write."""
        while self.writing and (wait or self.writing[0].done()):
            yield self.writing.pop(0).result()

    def _write(self, record: Record, copies: dict[str, dict[str, Tensor]]) -> Saved:
        run = self.run

        def write_files() -> dict[str, str]:
            run.check_lease()
            vocabulary = run.corpus.vocabulary.read(run.cache).items() if self.rank == 0 else ()
            tensors = (tensor_files(prefix, own, self.rank) for prefix, own in copies.items())
            return run.checkpoints.write_files(record.step, chain(vocabulary, *tensors))

        def commit() -> None:
            run.check_lease()
            run.checkpoints.commit(replace(record, files={name: own[name] for own in hashes for name in own}))

        hashes = [patiently(write_files)] * record.shards
        if self.group:
            distributed.gather_object(hashes[0], hashes if self.rank == 0 else None, group=self.group, group_dst=0)
        if self.rank == 0:
            patiently(commit)
        return Saved(record.step, run.checkpoints.folder(record.step).name)
