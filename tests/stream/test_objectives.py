"""The stream with several objectives, on real bitext."""

import itertools
from collections import Counter

import numpy as np
import pytest

from tests.corpus.helpers import prepared, tokens_of
from tests.stream.helpers import joined, same, unmasked
from xlm_models.batch import IGNORED
from xlm_platform.corpus.manifest import read_counts
from xlm_platform.train.planning.estimate import estimate
from xlm_platform.train.planning.run import Run

MIXED = ["train.objectives={mlm: 2, clm: 1, tlm: 3}", "train.steps=600"]


@pytest.fixture
def planned(xlm_job):
    return lambda *overrides: Run.planned(job := xlm_job("unused", *overrides), prepared(job)[1])


def test_objectives_take_turns_by_weight(planned):
    objectives = [batch.objective for batch in planned(*MIXED).stream().batches(0)]
    assert Counter(objectives) == {"mlm": 200, "clm": 100, "tlm": 300}
    assert all(len(set(objectives[start : start + 12])) == 3 for start in range(0, 600, 12))


def test_a_mixed_batch_depends_on_the_step_alone(planned):
    run = planned(*MIXED, "train.mask_alpha=0.5", "train.batch_size={0: 4, 50%: 9}")
    whole = list(run.stream().batches(0))
    assert same(map(joined, zip(*(run.stream(rank, 3).batches(0) for rank in range(3)), strict=True)), whole)
    assert same(run.stream().batches(333), whole[333:])
    assert sum(run.plan.tokens_before(333).values()) == sum(batch.tokens.size for batch in whole[:333])


def test_running_text_has_its_language_and_no_opening_token(planned):
    run = planned("train.objectives={mlm: 1}", "train.steps=20")
    vocabulary = run.corpus.vocabulary
    streams = [
        tokens_of(run.cache, run.corpus, run.corpus.languages[code].shards).tobytes() for code in run.config.languages
    ]
    for batch in run.stream().batches(0):
        assert batch.tokens.shape == (8, 32)
        for row, [language] in zip(unmasked(batch), batch.languages, strict=True):
            assert row.astype(vocabulary.dtype).tobytes() in 2 * streams[language]


def test_every_row_is_a_true_pair_and_all_come_in_both_directions(planned, django_bitext):
    run = planned("train.objectives={tlm: 1}", "train.steps=900", "train.seq_len=64", "data.alpha=0.5")
    tokenizer, true = run.corpus.vocabulary.tokenizer(run.cache), set()
    for code in ("ru", "sw"):
        sides = [
            tokenizer.encode((django_bitext / f"Django.en-{code}.{side}").read_text().splitlines())
            for side in ("en", code)
        ]
        true |= {(("en", tuple(a)), (code, tuple(b))) for a, b in zip(*sides, strict=True)}
    seen, padding, slots = Counter(), 0, 0
    for batch in run.stream().batches(0):
        padding, slots = padding + (~batch.real).sum(), slots + batch.real.size
        assert (~batch.real).mean(1).max() < 0.1
        for row, real, languages, places in zip(
            unmasked(batch), batch.real, batch.languages, batch.places, strict=True
        ):
            middle = np.flatnonzero(places == 0)[1]
            halves = [slice(middle), slice(middle, real.sum())]
            assert all(places[half].tolist() == list(range(len(row[half]))) for half in halves)
            assert all(len(set(languages[half])) == 1 for half in halves)
            seen[tuple((run.config.languages[languages[half][0]], tuple(row[half].tolist())) for half in halves)] += 1
    assert all(pair in true or pair[::-1] in true for pair in seen)
    assert np.mean([pair[::-1] in seen for pair in seen]) > 0.95
    assert sum(count for pair, count in seen.items() if pair in true) == pytest.approx(3600, rel=0.03)
    assert padding / slots < 0.06

    pairs = estimate(run).pairs
    swahili = sum(count for pair, count in seen.items() if "sw" in dict(pair))
    assert swahili / (7200 - swahili) == pytest.approx((pairs["en-sw"].pairs / pairs["en-ru"].pairs) ** 0.5, rel=0.02)
    assert f"{sum(pair.too_long for pair in pairs.values()):,} of" in estimate(run).warnings[-1]


@pytest.mark.parametrize("recipe", ["xlm-r", "modern"])
def test_without_language_embeddings_positions_run_on(planned, recipe):
    batch = next(planned(f"recipe={recipe}", "train.objectives={tlm: 1}").stream().batches(0))
    assert (batch.languages, batch.places) == (None, None)
    assert (batch.tokens[:, 0] == 0).all()
    assert ((batch.tokens == 2).sum(1) == 3).all()


def test_weighted_targets_are_rarer_words(planned):
    def mean_log_count(alpha):
        run = planned("train.objectives={mlm: 1}", "train.steps=50", f"train.mask_alpha={alpha}")
        labels = np.concatenate([batch.labels.ravel() for batch in itertools.islice(run.stream().batches(0), 50)])
        return np.log(read_counts(run.cache, 600, run.corpus.counts_path)[labels[labels != IGNORED]]).mean()

    assert mean_log_count(0.5) < mean_log_count(0) - 0.2
