"""Transfer with no fine-tuning: sentence retrieval and a linear probe, both on the mean of a layer's states."""

import functools
import warnings
from collections.abc import Sequence

import numpy as np

from xlm_models.errors import UserError
from xlm_models.inference import Pretrained
from xlm_platform.corpus.codes import embedded_as
from xlm_platform.evaluate.aligned import Aligned
from xlm_platform.evaluate.metrics import measure
from xlm_platform.evaluate.task_data import Dataset
from xlm_platform.evaluate.task_formats import Example

Results = dict[str, dict[str, float]]  # By language and measure.
_PENALTIES = (1e3, 1e2, 1e1, 1.0)
_QUERIES_AT_ONCE = 1000


def usual_layer(model: Pretrained) -> int:
    """Two thirds of the way up, where languages are most alike: 8 of 12."""
    return max(1, round(2 * model.model.config.layers / 3))


def retrieval(model: Pretrained, aligned: Aligned, layer: int) -> Results:
    """How often a sentence's nearest English one, by cosine, is its translation."""

    @functools.lru_cache(2)  # Many sets have the same English for every language.
    def directions(texts: tuple[str, ...], code: str) -> np.ndarray:
        vectors = _embed(model, texts, code, layer)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    results = {}
    for code, pairs in aligned.items():
        own, english = (directions(*side) for side in zip(zip(*pairs, strict=True), (code, "en"), strict=True))
        parts = np.split(own, range(_QUERIES_AT_ONCE, len(own), _QUERIES_AT_ONCE))
        nearest = np.concatenate([(part @ english.T).argmax(1) for part in parts])
        hits = [pairs[index][1] == pair[1] for index, pair in zip(nearest, pairs, strict=True)]
        results[code] = {"accuracy": float(np.mean(hits))}
    return results


def probe(model: Pretrained, dataset: Dataset, layer: int) -> Results:
    """A linear model, fitted on the source language, with the penalty that is best on that language's dev."""
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.preprocessing import StandardScaler

    task, source = dataset.task, dataset.source
    if task.kind == "tagging":
        raise UserError("The probe is for sentences and pairs. For tagging, use `xlm finetune`.")

    def features(examples: Sequence[Example], code: str) -> np.ndarray:
        u, *others = (_embed(model, side, code, layer) for side in zip(*(one.texts for one in examples), strict=True))
        return np.hstack([u, *(part for v in others for part in (v, abs(u - v), u * v))])

    def score(fitted: LogisticRegression | Ridge, examples: Sequence[Example], inputs: np.ndarray) -> dict[str, float]:
        guesses = fitted.predict(scaler.transform(inputs))
        return measure(task, [one.labels for one in examples], [[str(guess)] for guess in guesses])

    train, dev = dataset.train[source], dataset.dev[source]
    if len({example.labels for example in train}) < 2:
        raise UserError(f"The {len(train)} training examples all have one label. Take more of them.")
    scaler = StandardScaler()
    labels = np.array([one.labels[0] for one in train], float if task.kind == "regression" else str)
    inputs, dev_inputs = scaler.fit_transform(features(train, source)), features(dev, source)
    with warnings.catch_warnings(action="ignore"):
        candidates = [
            Ridge(p) if task.kind == "regression" else LogisticRegression(C=1 / p, max_iter=300) for p in _PENALTIES
        ]
        best = max(
            (one.fit(inputs, labels) for one in candidates), key=lambda one: score(one, dev, dev_inputs)[dataset.metric]
        )
    return {code: score(best, own, features(own, code)) for code, own in dataset.test.items()}


def _embed(model: Pretrained, texts: Sequence[str], code: str, layer: int) -> np.ndarray:
    return model.embed(texts, layer, truncate=True, lang=embedded_as(code, model.model.config.languages))
