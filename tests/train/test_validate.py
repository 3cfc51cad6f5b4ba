import math
from collections import Counter

import pytest
import torch
from torch.nn import functional as F

from tests.corpus.helpers import prepared, tokens_of
from tests.models.helpers import as_transformers, on_ranks, random_model
from xlm_models.objectives import IGNORED
from xlm_platform.train.recipe import encoder_config
from xlm_platform.train.validate import Validation, masked_held_out


def scores_on(rank, ranks, job, micro_batch=5):
    scores = Validation(*prepared(job), 32, 10_000, rank, ranks)(
        random_model(encoder_config(job, 600)), micro_batch, "fp32"
    )
    return {f"{code} {name}": value for code, score in scores.items() for name, value in vars(score).items()}


def test_scores_equal_transformers_and_a_counted_unigram_model(small_job):
    job = small_job("unused")
    (cache, corpus), scores = prepared(job), scores_on(0, 1, job)
    theirs = as_transformers(random_model(encoder_config(job, 600))).eval()
    for code, language in corpus.languages.items():
        tokens, positions, labels = map(torch.tensor, masked_held_out(cache, corpus, code, 32, 10_000))
        assert (tokens != 1).sum() - len(tokens) == language.valid_tokens
        logits = theirs(tokens, tokens != 1).logits.take_along_dim(positions[..., None], 1)[labels != IGNORED]
        labels = labels[labels != IGNORED]
        assert scores[f"{code} loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)
        assert scores[f"{code} accuracy"] == pytest.approx((logits.argmax(1) == labels).double().mean().item())

        counts = Counter(token for token in tokens_of(cache, corpus, language.shards).tolist() if token != 2)
        unseen = len(counts) / (counts.total() + len(counts))
        p = [(1 - unseen) * counts[label] / counts.total() + unseen / 600 for label in labels.tolist()]
        assert scores[f"{code} unigram_loss"] == pytest.approx(-sum(map(math.log, p)) / len(p))


def test_scores_do_not_depend_on_workers_or_micro_batches(small_job, tmp_path):
    job = small_job("unused")
    expected = scores_on(0, 1, job, micro_batch=1)
    assert on_ranks(scores_on, 3, tmp_path, job) == [pytest.approx(expected, rel=1e-6)] * 3
