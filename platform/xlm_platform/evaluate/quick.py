"""The measures that a job's `evaluate` section asks for during pretraining."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from xlm_models.errors import UserError
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.codes import matching
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.evaluate.aligned import Aligned, load_aligned
from xlm_platform.evaluate.spans import Span, spans_by_language
from xlm_platform.evaluate.task_data import Dataset, load_dataset
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.settings.pretraining import Evaluate, Job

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

    @classmethod
    def of(cls, job: Job, cache: Cache, corpus: Corpus, embedded: tuple[str, ...]) -> QuickMeasures:
        """By default, in the languages that the run trains on."""
        settings, most = job.evaluate, job.evaluate.max_examples
        spans, aligned, dataset = {}, {}, None
        if settings.layer is not None and settings.layer > job.model.shape[0]:
            raise UserError(f"evaluate.layer is {settings.layer}, and the model has {job.model.shape[0]} layers.")
        if settings.bits_per_byte and list(job.train.objectives) != ["clm"]:
            texts = {
                code: cache.read(own.valid_text_path).decode().split("\n") for code, own in corpus.languages.items()
            }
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
        from xlm_platform.evaluate.losses import bits_per_byte
        from xlm_platform.evaluate.transfer import probe, retrieval, usual_layer

        layer, config = usual_layer(model) if self.layer is None else self.layer, model.model.config
        spanned = [] if config.causal else [c for c in self.spans if not config.languages or c in config.languages]
        measures = {
            "bits_per_byte": {code: bits_per_byte(model, self.spans[code], code) for code in spanned},
            "retrieval": {code: own["accuracy"] for code, own in retrieval(model, self.aligned, layer).items()},
        }
        if self.dataset:
            measures["probe"] = {c: own[self.dataset.metric] for c, own in probe(model, self.dataset, layer).items()}
        return {name: own for name, own in measures.items() if own}


def probe_data(settings: Evaluate, score_on: str = "test") -> Dataset:
    sizes = {"max_train": 4 * settings.max_examples, "max_test": settings.max_examples}
    task = TaskData.model_validate(
        {"data": settings.probe, "languages": settings.languages, "score_on": score_on} | sizes
    )
    if (dataset := load_dataset(task)).task.kind == "tagging":
        raise UserError("evaluate.probe is a tagging task. The probe is for sentences and pairs.")
    return dataset


def _among(by_language: dict[str, T], corpus: Corpus, job: Job, key: str) -> dict[str, T]:
    if not (kept := {c: own for c, own in by_language.items() if job.evaluate.languages or matching(c, corpus.codes)}):
        raise UserError(f"evaluate.{key} has none of the run's languages. Name some of its own in evaluate.languages.")
    return kept
