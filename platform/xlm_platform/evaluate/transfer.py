"""Transfer with no fine-tuning: sentence retrieval and a linear probe, both on the mean of a layer's states."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from xlm_models.errors import UserError
from xlm_models.inference import Pretrained
from xlm_platform.evaluate.aligned import Aligned
from xlm_platform.languages.codes import embedded_as
from xlm_platform.scores.sampling import Sample, sample_of
from xlm_platform.tasks.dataset import Dataset
from xlm_platform.tasks.formats import Example
from xlm_platform.tasks.metrics import Labels, measure, sample_of_predictions

Results = dict[str, dict[str, float]]  # By language and measure.
_PENALTIES = (1e3, 1e2, 1e1, 1.0)
_QUERIES_AT_ONCE = 1000


def usual_layer(model: Pretrained) -> int:
    """Two thirds of the way up, where languages are most alike: 8 of 12."""
    return max(1, round(2 * model.model.config.layers / 3))


def retrieval(model: Pretrained, aligned: Aligned, layer: int) -> Results:
    """How often a sentence's nearest English one, by cosine, is its translation."""
    retriever = Retriever(model, layer)
    return {code: {"accuracy": retriever.accuracy(code, pairs)[0]} for code, pairs in aligned.items()}


def probe(model: Pretrained, dataset: Dataset, layer: int) -> Results:
    fitted = Probe(model, dataset, layer)
    return {code: measure(dataset.task, *fitted.truth_and_guesses(code)) for code in dataset.test}


class Retriever:
    def __init__(self, model: Pretrained, layer: int) -> None:
        @functools.lru_cache(2)  # Many sets have the same English for every language.
        def directions(texts: tuple[str, ...], code: str) -> np.ndarray:
            vectors = _embed(model, texts, code, layer)
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

        self._directions = directions

    def accuracy(self, code: str, pairs: Sequence[tuple[str, str]]) -> tuple[float, Sample]:
        sentences, translations = zip(*pairs, strict=True)
        queries = self._directions(sentences, code)
        english = self._directions(translations, "en")
        parts = np.split(queries, range(_QUERIES_AT_ONCE, len(queries), _QUERIES_AT_ONCE))
        nearest = np.concatenate([(part @ english.T).argmax(1) for part in parts])
        hits = np.array([translations[index] == true for index, true in zip(nearest, translations, strict=True)])
        return float(hits.mean()), sample_of(len(hits), lambda part: float(hits[part].mean()))


class Probe:
    """A linear model, fitted on the source language, with the penalty that is best on that language's dev."""

    def __init__(self, model: Pretrained, dataset: Dataset, layer: int) -> None:
        if dataset.task.kind == "tagging":
            raise UserError("The probe is for sentences and pairs. For tagging, use `xlm finetune`.")
        self.model, self.dataset, self.layer = model, dataset, layer

    def truth_and_guesses(self, code: str) -> tuple[Labels, Labels]:
        """Label a language's test examples. The first call fits the probe."""
        scaler, linear = self._fitted
        examples = self.dataset.test[code]
        return _truth_and_guesses(linear, examples, scaler.transform(self._features(examples, code)))

    def score(self, code: str) -> tuple[float, Sample]:
        task, metric, labels = self.dataset.task, self.dataset.metric, self.truth_and_guesses(code)
        return measure(task, *labels)[metric], sample_of_predictions(task, metric, *labels)

    @functools.cached_property
    def _fitted(self) -> tuple[Any, Any]:
        """The scaler of the features, and the linear model."""
        from sklearn.linear_model import LogisticRegression, Ridge
        from sklearn.preprocessing import StandardScaler

        task, source = self.dataset.task, self.dataset.source
        train, dev = self.dataset.train[source], self.dataset.dev[source]
        if len({example.labels for example in train}) < 2:
            raise UserError(f"The {len(train)} training examples all have one label. Take more of them.")
        labels = np.array([one.labels[0] for one in train], float if task.kind == "regression" else str)
        scaler = StandardScaler()
        inputs = scaler.fit_transform(self._features(train, source))
        dev_inputs = scaler.transform(self._features(dev, source))

        def on_dev(linear: Any) -> float:
            return measure(task, *_truth_and_guesses(linear, dev, dev_inputs))[self.dataset.metric]

        with warnings.catch_warnings(action="ignore"):
            candidates = [
                Ridge(p) if task.kind == "regression" else LogisticRegression(C=1 / p, max_iter=300) for p in _PENALTIES
            ]
            return scaler, max((linear.fit(inputs, labels) for linear in candidates), key=on_dev)

    def _features(self, examples: Sequence[Example], code: str) -> np.ndarray:
        sides = zip(*(one.texts for one in examples), strict=True)
        u, *others = (_embed(self.model, side, code, self.layer) for side in sides)
        return np.hstack([u, *(part for v in others for part in (v, abs(u - v), u * v))])


def _truth_and_guesses(linear: Any, examples: Sequence[Example], inputs: np.ndarray) -> tuple[Labels, Labels]:
    return [one.labels for one in examples], [[str(guess)] for guess in linear.predict(inputs)]


def _embed(model: Pretrained, texts: Sequence[str], code: str, layer: int) -> np.ndarray:
    return model.embed(texts, layer, truncate=True, lang=embedded_as(code, model.model.config.languages))
