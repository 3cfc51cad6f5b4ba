"""`xlm evaluate`: load models, and score them side by side."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_models.inference import Pretrained
from xlm_platform.evaluate.aligned import load_aligned
from xlm_platform.evaluate.lineage import training_texts
from xlm_platform.evaluate.losses import text_losses
from xlm_platform.evaluate.transfer import Results, probe, retrieval, usual_layer
from xlm_platform.evaluate.unseen import unseen_texts
from xlm_platform.models.find import find_model
from xlm_platform.models.load import load_model
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.tasks.dataset import load_dataset


@dataclass(frozen=True)
class Scored:
    layer: int | None
    languages: Results
    mean: dict[str, float]


@dataclass(frozen=True)
class Evaluation(Scored):
    baselines: dict[str, Scored]
    left_out: dict[str, int]  # Under `loss`: the lines of each language's sample that are training text.


def evaluate(
    models: Sequence[str],
    measure: str,
    path: str,
    layer: int | None,
    languages: Sequence[str] | None,
    lang: str | None,
    most: int | None,
) -> Evaluation:
    """The first model is the user's, and the others are baselines."""
    score: Callable[[Pretrained, int], Results]
    left_out: dict[str, int] = {}
    if measure == "retrieval":
        aligned = load_aligned(path, languages, most)
        score = lambda model, depth: retrieval(model, aligned, depth)  # noqa: E731
    elif measure == "probe":
        dataset = load_dataset(
            TaskData.model_validate(
                {"data": path, "languages": languages, "source": lang, "max_train": most, "max_test": most}
            )
        )
        score = lambda model, depth: probe(model, dataset, depth)  # noqa: E731
    elif measure == "loss":
        training = {text.corpus.digest: text for name in models for text in training_texts(name)}
        unseen = unseen_texts(path, languages, lang, most, list(training.values()))
        texts = {code: text.lines for code, text in unseen.items() if text.lines}
        left_out = {code: text.trained_on for code, text in unseen.items()}
        score = lambda model, _: text_losses(model, texts, most)  # noqa: E731
    else:
        raise UserError(f"There is no measure {measure!r}. Choose retrieval, probe or loss.")

    for name in models:  # A mistyped baseline should not cost the others' results.
        find_model(name, weights=False)

    def scored(name: str) -> Scored:
        model = load_model(name)
        results = score(model, depth := usual_layer(model) if layer is None else layer)
        names = dict.fromkeys(name for own in results.values() for name in own)
        mean = {name: statistics.fmean(own[name] for own in results.values() if name in own) for name in names}
        return Scored(None if measure == "loss" else depth, results, mean)

    return Evaluation(
        **vars(scored(models[0])), baselines={name: scored(name) for name in models[1:]}, left_out=left_out
    )
