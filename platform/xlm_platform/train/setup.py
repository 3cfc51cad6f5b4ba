"""From a job to its prepared data and its planned run. `prepare`, `plan` and `train` all come this way."""

from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.demo_text import DEMO, write_demo_text
from xlm_platform.corpus.gather import Found, find, tell_passed_over
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.corpus.prepare import prepare_corpus
from xlm_platform.job import Job, Source, Vocab
from xlm_platform.lease import is_held
from xlm_platform.mapping import Map
from xlm_platform.storage import Location
from xlm_platform.train.origin import Origin, origin_of


@dataclass(frozen=True)
class Setup:
    found: Found
    origin: Origin

    @classmethod
    def of(cls, job: Job, anew: bool = False, quiet: bool = False) -> "Setup":
        """Refuses what it can before anything is written or started."""
        storage, data = Location.of(job.storage), job.data
        if [source.path for source in data.text] == [DEMO]:
            write_demo_text(folder := storage / "demo-text")
            data = data.model_copy(update={"text": [Source(path=folder.name)]})
        found = find(data, storage.name)
        tell_passed_over([] if quiet else found.passed_over)
        return cls(found, origin_of(job, anew))

    @property
    def job(self) -> Job:
        return self.origin.job

    @property
    def cache(self) -> Cache:
        return Cache.under(Location.of(self.job.storage))

    def corpus(self, run: Map) -> Corpus:
        if is_held(self.cache.root):
            raise UserError(f"`xlm clean` is at work in {self.cache.root}. Run the command again when it has ended.")
        vocab = Vocab() if self.origin.final else self.job.vocab
        return prepare_corpus(self.found, self.job.data, vocab, self.cache, run, self.origin.tokenizer)
