"""The measures that a job's `evaluate` section asks for during pretraining."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from xlm_models.errors import UserError
from xlm_models.objectives import all_causal
from xlm_platform.corpus.manifest import Corpus, read_held_out_lines
from xlm_platform.evaluate.aligned import Aligned, load_aligned
from xlm_platform.evaluate.spans import Span, spans_by_language
from xlm_platform.languages.codes import matching
from xlm_platform.output.console import note, some_of
from xlm_platform.scores.sampling import Sample
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.settings.pretraining import Evaluate, Job
from xlm_platform.storage.cache import Cache
from xlm_platform.tasks.dataset import Dataset, load_dataset

if TYPE_CHECKING:
    from xlm_models.inference import Pretrained

T = TypeVar("T")
Measures = dict[str, dict[str, float]]  # By measure and language.


@dataclass(frozen=True)
class QuickMeasures:
    """The driver reads their data, so that a wrong path is refused before training. That needs no torch."""

    layer: int | None
    spans: dict[str, list[Span]]
    aligned: Aligned
    dataset: Dataset | None
    steps: frozenset[int] | None = None  # The validations at which to measure, in place of evaluate.every.
    last_measured: int | None = None  # The step that a launch resumes at, if its measures are stored already.

    @classmethod
    def of(cls, job: Job, cache: Cache, corpus: Corpus, embedded: tuple[str, ...]) -> QuickMeasures:
        """By default, in the languages that the run trains on."""
        settings, most = job.evaluate, job.evaluate.max_examples
        spans, aligned, dataset = {}, {}, None
        if settings.layer is not None and settings.layer > job.model.shape[0]:
            raise UserError(f"evaluate.layer is {settings.layer}, and the model has {job.model.shape[0]} layers.")
        if settings.bits_per_byte and not all_causal(job.train.objectives):
            texts = {code: read_held_out_lines(cache, language) for code, language in corpus.languages.items()}
            spans = spans_by_language(texts, most)
        if settings.retrieval:
            aligned = _among(load_aligned(settings.retrieval, settings.languages, most), corpus, job, "retrieval")
        if settings.probe:
            dataset = probe_data(settings)
            dataset = replace(dataset, test=_among(dataset.test, corpus, job, "probe"))
        needed = [*aligned, *["en"] * bool(aligned), *([dataset.source, *dataset.test] if dataset else [])]
        if embedded and (missing := [code for code in needed if not matching(code, embedded)]):
            raise UserError(f"The evaluate section needs {missing[0]}, and the model has no language embedding for it.")
        return cls(settings.layer, spans, aligned, dataset)

    def __bool__(self) -> bool:
        return bool(self.spans or self.aligned or self.dataset)

    def __call__(self, model: Pretrained) -> Measures:
        measures: Measures = {}
        for name, code, take in self.jobs(model):
            measures.setdefault(name, {})[code] = take()[0]
        return measures

    def jobs(self, model: Pretrained) -> list[tuple[str, str, Callable[[], tuple[float, Sample]]]]:
        """List each measure and language, with the function that takes it."""
        from xlm_platform.evaluate.losses import sampled_bits_per_byte
        from xlm_platform.evaluate.transfer import Probe, Retriever, usual_layer

        config = model.model.config
        layer = usual_layer(model) if self.layer is None else self.layer
        jobs: list[tuple[str, str, Callable[[], tuple[float, Sample]]]] = []
        for code, spans in self.spans.items():
            if not config.causal and (not config.languages or code in config.languages):
                jobs.append(("bits_per_byte", code, partial(sampled_bits_per_byte, model, spans, code)))
        retriever = Retriever(model, layer)
        jobs += [("retrieval", code, partial(retriever.accuracy, code, pairs)) for code, pairs in self.aligned.items()]
        if self.dataset:
            probe = Probe(model, self.dataset, layer)
            jobs += [("probe", code, partial(probe.score, code)) for code in self.dataset.test]
        return jobs


def probe_data(settings: Evaluate, score_on: str = "test") -> Dataset:
    sizes = {"max_train": 4 * settings.max_examples, "max_test": settings.max_examples}
    task = TaskData.model_validate(
        {"data": settings.probe, "languages": settings.languages, "score_on": score_on} | sizes
    )
    if (dataset := load_dataset(task)).task.kind == "tagging":
        raise UserError("evaluate.probe is a tagging task. The probe is for sentences and pairs.")
    return dataset


def in_trained_languages(by_language: Mapping[str, T], trained: Collection[str], data: str) -> dict[str, T]:
    """Keep the part of some evaluation data that is in the languages of training, and name what that leaves out."""
    matches = {code: matching(code, trained) for code in by_language}
    kept = {code: items for code, items in by_language.items() if matches[code]}
    unmatched = [code for code in by_language if code not in kept]
    matched = set(matches.values())
    unscored = [code for code in trained if code not in matched]
    if kept and unmatched:
        note(f"Left out of {data}, since they match no language of the training text: {some_of(unmatched, 200)}")
    if kept and unscored:
        note(f"Trained on, but not scored by {data}: {some_of(unscored, 200)}")
    return kept


def _among(by_language: dict[str, T], corpus: Corpus, job: Job, key: str) -> dict[str, T]:
    if job.evaluate.languages:
        return by_language
    if not (kept := in_trained_languages(by_language, corpus.codes, f"evaluate.{key}")):
        raise UserError(f"evaluate.{key} has none of the run's languages. Name some of its own in evaluate.languages.")
    return kept
