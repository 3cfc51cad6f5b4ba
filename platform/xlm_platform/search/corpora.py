"""Prepare the data for each of a search's points, and find the held-out text that they can all be scored on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from xlm_models.errors import UserError
from xlm_platform.corpus.manifest import Corpus, read_held_out_lines
from xlm_platform.corpus.provenance import SourcedCorpus
from xlm_platform.runtime.parallel_map import ParallelMap
from xlm_platform.search.records import SearchRecord
from xlm_platform.search.space import Point, Space, job_at, settings_at
from xlm_platform.settings.base import Source
from xlm_platform.settings.pretraining import Job
from xlm_platform.settings.roles import Role
from xlm_platform.storage.cache import Cache, key_of
from xlm_platform.storage.layout import CORPORA
from xlm_platform.storage.location import Location, StorageFault
from xlm_platform.train.planning.inputs import RunInputs

_FIRST = "first-"  # It begins the stored name of a preparation that only finds the held-out text.

Corpora = dict[str, Corpus | str]  # By the point's key: its corpus, or why there is none.


class PreparedPoints(NamedTuple):
    corpora: Corpora
    texts: dict[str, list[str]]  # The held-out lines of the languages that every point has.
    job: Job  # With those as its data.valid, if the points would each hold out their own.


def prepare_points(
    job: Job,
    space: Space,
    points: list[Point],
    folder: Location,
    parallel: ParallelMap,
    earlier: SearchRecord | None,
    thorough: bool,
) -> PreparedPoints:
    final = _Preparer(points, folder / CORPORA, "", earlier.digests if earlier else {}, parallel, thorough)
    if not any(Job.has_role(key, Role.HOLDS_OUT) for key in space.keys):
        corpora = final.prepare_all(job)
        return PreparedPoints(corpora, _shared_texts(job, corpora), job)
    # Each point would hold out other lines, and train on the others'. So they are prepared twice.
    pins = {key_of(point): final.pin(point, _FIRST).read_record(SourcedCorpus) for point in points if earlier}
    digests = {key: pinned.corpus.digest for key, pinned in pins.items() if pinned}
    texts = _shared_texts(job, replace(final, prefix=_FIRST, digests=digests).prepare_all(job))
    job = _with_validation(job, texts, folder)
    return PreparedPoints(final.prepare_all(job), texts, job)


@dataclass(frozen=True)
class _Preparer:
    points: list[Point]
    pins: Location
    prefix: str
    digests: dict[str, str]  # Of the corpora that the search has begun on.
    parallel: ParallelMap
    thorough: bool

    def pin(self, point: Point, prefix: str) -> Location:
        return self.pins / f"{prefix}{key_of(point)}.json"

    def prepare_all(self, job: Job) -> Corpora:
        corpora: Corpora = {}
        for point in self.points:
            key = key_of(point)
            try:
                corpora[key] = self._prepare(job, point, quiet=bool(corpora))
            except UserError as error:
                if key in self.digests or isinstance(error, StorageFault):
                    raise
                corpora[key] = str(error)  # The point is infeasible, and its trials fail alone.
        if not any(isinstance(corpus, Corpus) for corpus in corpora.values()):
            raise UserError(str(next(iter(corpora.values()))))
        return corpora

    def _prepare(self, job: Job, point: Point, quiet: bool) -> Corpus:
        digest = self.digests.get(key_of(point))
        inputs = RunInputs.of(job_at(job, point), anew=True, quiet=quiet, has_tokens=digest is not None)
        corpus = inputs.pinned_corpus(self.pin(point, self.prefix), digest, self.parallel, self.thorough)
        wanted = settings_at(point).get("data.max_languages") or 0
        if wanted > len(corpus.languages) + len(corpus.left_out):
            self.pin(point, self.prefix).remove()
            raise UserError(f"The corpus has only {len(corpus.languages)} languages.")
        return corpus


def _shared_texts(job: Job, corpora: Corpora) -> dict[str, list[str]]:
    first, *others = (corpus for corpus in corpora.values() if isinstance(corpus, Corpus))
    shared = [code for code in first.languages if all(code in corpus.languages for corpus in others)]
    texts = {code: read_held_out_lines(Cache.under(job.root), first.languages[code]) for code in shared}
    if not any(texts.values()):
        raise UserError("No language with held-out text is in every trial, so they cannot be compared.")
    return {code: lines for code, lines in texts.items() if lines}


def _with_validation(job: Job, texts: dict[str, list[str]], folder: Location) -> Job:
    sources = []
    for code, lines in texts.items():
        text = "\n".join(lines)
        file = folder / "valid" / f"{key_of(code, text)}.txt"
        if not file.exists():
            file.write(text.encode())
        sources.append(Source(path=file.name, language=code))
    return job.with_value("data.valid", sources)
