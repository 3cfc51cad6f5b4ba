"""What is settled before any trial starts: the prepared data, the text that all are scored on, and the budget."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from xlm_models.errors import UserError
from xlm_platform.corpus.cache import Cache, key_of
from xlm_platform.corpus.codes import matching
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.evaluate.aligned import load_aligned
from xlm_platform.evaluate.quick import QuickMeasures, probe_data
from xlm_platform.evaluate.spans import spans_by_language
from xlm_platform.evaluate.task_data import load_dataset
from xlm_platform.mapping import Map
from xlm_platform.search.records import Scoring
from xlm_platform.search.space import Point, Space, job_at, settings_at
from xlm_platform.settings.common import Source
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.load import load
from xlm_platform.settings.pretraining import Job
from xlm_platform.storage import Location
from xlm_platform.train.estimate import estimate
from xlm_platform.train.origin import origin_of
from xlm_platform.train.run import Run
from xlm_platform.train.setup import Setup

_HOLDING_OUT = ("data.text", "data.valid", "data.aliases", "data.held_out")


@dataclass(frozen=True)
class Setting:
    job: Job
    axes: list[str]  # Those that the prepared data depends on.
    corpora: dict[str, Corpus | str]  # Or why there is none.
    scoring: Scoring
    quick: QuickMeasures
    task: FinetuneJob | None
    budget: float | None  # Tokens or FLOPs.

    def corpus_at(self, point: Point) -> Corpus:
        if isinstance(corpus := self.corpora[key_of({name: point[name] for name in self.axes})], str):
            raise UserError(corpus)
        return corpus

    @property
    def digests(self) -> dict[str, str]:
        return {key: corpus.digest for key, corpus in self.corpora.items() if isinstance(corpus, Corpus)}


def settle(job: Job, space: Space, folder: Location, run: Map, known: list[Point] | None = None) -> Setting:
    cache, points = Cache.under(job.root), space.preparations(known)
    corpora = _prepare_all(job, points, run)
    if not (made := [corpus for corpus in corpora.values() if isinstance(corpus, Corpus)]):
        raise UserError(str(next(iter(corpora.values()))))
    shared = [code for code in made[0].languages if all(code in corpus.languages for corpus in made)]
    texts = {code: text for code in shared if (text := cache.read(made[0].languages[code].valid_text_path))}
    if not texts:
        raise UserError("No language with held-out text is in every trial, so they cannot be compared.")
    if any(key.startswith(_HOLDING_OUT) for key in space.keys):  # Each would hold out other lines, and train on these.
        job = _with_validation(job, texts, folder)
        corpora = _prepare_all(job, points, run)
    if job.search.score == "loss" and len({corpus.vocabulary.digest for corpus in made}) > 1:
        raise UserError(
            "These trials have different vocabularies, and a loss for each token cannot compare them. "
            "Use search.score=bits_per_byte."
        )

    quick, task, scored = _measures(job, {code: text.decode().split("\n") for code, text in texts.items()})
    by_size = sorted(scored, key=lambda code: -max(corpus.languages[scored[code]].tally.bytes for corpus in made))
    third = max(1, len(by_size) // 3) if len(by_size) > 1 else 0
    high, low = (
        _group(given, usual, scored)
        for given, usual in [(job.search.high, by_size[:third]), (job.search.low, by_size[len(by_size) - third :])]
    )
    budget = None if job.search.equal == "time" or "train.steps" in space.keys else _budget(job, points, corpora)
    return Setting(job, list(points[0]), corpora, Scoring(job.search.score, by_size, high, low), quick, task, budget)


def _budget(job: Job, points: list[Point], corpora: dict[str, Corpus | str]) -> float | None:
    """What the job's own settings would use. If they are infeasible by themselves, the first point that is not."""
    made = [(point, own) for point in points if isinstance(own := corpora[key_of(point)], Corpus)]
    vocabulary = made[0][1].vocabulary
    sized = replace(made[0][1], vocabulary=replace(vocabulary, size=job.vocab.size or vocabulary.size))
    for point, corpus in [({}, sized), *made]:
        with suppress(UserError):
            return cost(planned(job_at(job, point), corpus), job.search.equal)
    return None


def planned(job: Job, corpus: Corpus) -> Run:
    origin = origin_of(job, anew=True)
    return Run.planned(origin.job, corpus, origin=origin)


def cost(run: Run, equal: str) -> float:
    return estimate(run).flops if equal == "flops" else estimate(run).tokens


def _prepare_all(job: Job, points: list[Point], run: Map) -> dict[str, Corpus | str]:
    corpora: dict[str, Corpus | str] = {}
    for point in points:
        try:
            corpus = Setup.of(job_at(job, point), anew=True, quiet=bool(corpora)).corpus(run)
            if (settings_at(point).get("data.max_languages") or 0) > len(corpus.languages):
                raise UserError(f"The corpus has only {len(corpus.languages)} languages.")
            corpora[key_of(point)] = corpus
        except UserError as error:
            corpora[key_of(point)] = str(error)
    return corpora


def _with_validation(job: Job, texts: dict[str, bytes], folder: Location) -> Job:
    sources = []
    for code, text in texts.items():
        if not (file := folder / "valid" / f"{key_of(code, text.decode())}.txt").exists():
            file.write(text)
        sources.append(Source(path=file.name, language=code))
    return job.model_copy(update={"data": job.data.model_copy(update={"valid": sources})})


def _measures(job: Job, texts: dict[str, list[str]]) -> tuple[QuickMeasures, FinetuneJob | None, dict[str, str]]:
    """Also the languages that get a score, each with its code in the corpus. Tasks are scored on dev, never on test."""
    score, settings, task = job.search.score, job.evaluate, None
    quick = QuickMeasures(settings.layer, {}, {}, None)

    def shared(by_language: dict[str, Any]) -> dict[str, Any]:
        return {code: own for code, own in by_language.items() if matching(code, texts)}

    if score == "bits_per_byte":
        if list(job.train.objectives) == ["clm"] and "train.objectives" not in Space.of(job).keys:
            raise UserError("Bits per byte need a model that fills masks. For CLM alone, set search.score=loss.")
        quick = replace(quick, spans=spans_by_language(texts, settings.max_examples))
    elif score == "retrieval":
        aligned = load_aligned(str(settings.retrieval), settings.languages, settings.max_examples)
        quick = replace(quick, aligned=shared(aligned))
    elif score == "probe":
        dataset = probe_data(settings, "dev")
        quick = replace(quick, dataset=replace(dataset, test=shared(dataset.test)))
    elif score == "task":
        task = load(FinetuneJob, str(job.search.task), ["model.from=trial", "model.baselines=", "task.score_on=dev"])
    on_task = load_dataset(task.task).test if task else quick.dataset.test if quick.dataset else {}
    if not (codes := shared(texts if score == "loss" else {**quick.spans, **quick.aligned, **on_task})):
        raise UserError(f"The data for search.score={score} has none of the languages that all trials train on.")
    return quick, task, {code: str(matching(code, texts)) for code in codes}


def _group(given: list[str] | None, usual: list[str], scored: dict[str, str]) -> list[str]:
    if missing := [code for code in given or () if not matching(code, scored)]:
        raise UserError(f"search.high or search.low has {missing[0]}, and only these are scored: {', '.join(scored)}.")
    return [str(matching(code, scored)) for code in given] if given else usual
