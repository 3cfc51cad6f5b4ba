"""Entity F1 in every scheme is seqeval's."""

import random

import pytest
from seqeval.metrics import f1_score
from seqeval.scheme import BILOU, IOBES

from xlm_models.config import Task
from xlm_platform.tasks.metrics import measure

# The letters for a word alone, and for the first, the inner and the last words of a longer entity.
SCHEMES = {"BIO": "BBII", "BIOES": "SBIE", "BILOU": "UBIL", "BMES": "SBME"}


def entity_f1(truth, predicted):
    labels = tuple({tag for tags in truth for tag in tags})
    return measure(Task("tagging", labels), truth, predicted)["entity_f1"]


def written(spans, scheme):
    alone, first, inner, last = SCHEMES[scheme]
    tags = []
    for kind, length in spans:
        letters = alone if length == 1 else first + inner * (length - 2) + last
        tags += [f"{letter}-{kind}" if kind else "O" for letter in letters]
    return tags


@pytest.mark.parametrize("scheme", SCHEMES)
def test_well_formed_tags(scheme):
    rng = random.Random(0)
    kinds = ["", "PER", "LOC", "WORK-OF-ART"]
    true = [[(rng.choice(kinds), rng.randint(1, 4)) for _ in range(5)] for _ in range(100)]
    guessed = [rng.sample(spans, 5) if rng.random() < 0.5 else spans for spans in true]
    # seqeval has no BMES, which is BIOES with another letter.
    theirs = ([written(spans, "BILOU" if scheme == "BILOU" else "BIOES") for spans in side] for side in (true, guessed))
    expected = f1_score(*theirs, mode="strict", scheme=BILOU if scheme == "BILOU" else IOBES)
    assert 0.4 < expected < 0.9
    ours = ([written(spans, scheme) for spans in side] for side in (true, guessed))
    assert entity_f1(*ours) == pytest.approx(expected)


@pytest.mark.parametrize("tags", ["O B-A I-A B-B I-B", "O B-A I-A E-A S-A B-B I-B E-B S-B", "O B I"])
def test_any_sequence_that_a_model_may_give(tags):
    rng = random.Random(1)
    truth, predicted = ([rng.choices(tags.split(), k=8) for _ in range(300)] for _ in range(2))
    assert entity_f1(truth, predicted) == pytest.approx(f1_score(truth, predicted))
