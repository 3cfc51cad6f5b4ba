"""From a job to its prepared data and its planned run. `prepare`, `plan` and `train` all come this way."""

import uuid
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.demo_text import DEMO, write_demo_text
from xlm_platform.corpus.find import Found, find, tell_passed_over
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.corpus.prepare import prepare_corpus
from xlm_platform.layout import DEMO_TEXT, LOGS
from xlm_platform.lease import exclusively, is_held
from xlm_platform.mapping import Map
from xlm_platform.runtime import Runtime
from xlm_platform.settings.common import Source
from xlm_platform.settings.pretraining import Job, Vocab
from xlm_platform.train.origin import Origin, origin_of
from xlm_platform.train.run import Run


@dataclass(frozen=True)
class Setup:
    found: Found
    origin: Origin

    @classmethod
    def of(cls, job: Job, anew: bool = False, quiet: bool = False) -> "Setup":
        """Refuses what it can before anything is written or started."""
        storage, data = job.root, job.data
        if [source.path for source in data.text] == [DEMO]:
            write_demo_text(folder := storage / DEMO_TEXT)
            data = data.model_copy(update={"text": [Source(path=folder.name)]})
        found = find(data, storage.name)
        tell_passed_over([] if quiet else found.passed_over)
        return cls(found, origin_of(job, anew))

    @property
    def job(self) -> Job:
        return self.origin.job

    @property
    def cache(self) -> Cache:
        return Cache.under(self.job.root)

    def corpus(self, run: Map) -> Corpus:
        if is_held(self.cache.root):
            raise UserError(f"`xlm clean` is at work in {self.cache.root}. Run the command again when it has ended.")
        vocab = Vocab() if self.origin.final else self.job.vocab
        return prepare_corpus(self.found, self.job.data, vocab, self.cache, run, self.origin.tokenizer)


def prepared(job: Job, anew: bool = False) -> tuple[Setup, Corpus]:
    """For a command that has no folder of its own."""
    setup, sign = Setup.of(job, anew), job.root / LOGS / f"preparing-{uuid.uuid4().hex}"  # `clean` waits for it.
    try:
        with Runtime(job.root) as runtime, exclusively(sign):
            return setup, setup.corpus(runtime.map)
    finally:
        sign.remove()


def new_run(job: Job, anew: bool = False) -> Run:
    setup, corpus = prepared(job, anew)
    return Run.planned(setup.job, corpus, origin=setup.origin)
