import hashlib
import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xlm_models.objectives import IGNORED
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.manifest import Corpus, Language, Vocabulary
from xlm_platform.jobfile import load_job
from xlm_platform.storage import Damaged, Location
from xlm_platform.stream.batches import Stream
from xlm_platform.stream.mixture import quota
from xlm_platform.stream.shuffle import shuffled_rows
from xlm_platform.train.recipe import extended, first_plan

SIZES = {"big": 200_000, "mid": 9000, "rare": 20}
FIRST_ID = {"big": 10, "mid": 300_000, "rare": 400_000}
seeded = settings(derandomize=True, deadline=None, max_examples=60)


@pytest.fixture(scope="module")
def stream_of(tmp_path_factory):
    """Streams over a corpus in which every token is another id, so a row tells where it came from."""
    storage = tmp_path_factory.mktemp("storage")
    cache, languages = Cache.under(Location.of(storage)), {}
    for code, size in SIZES.items():
        shards = np.split(np.arange(size, dtype="<u4") + FIRST_ID[code], [size // 3, size // 3, size // 2])
        paths = [cache.write("tokens", ".bin", shard.tobytes()) for shard in shards]
        languages[code] = Language(1, 100, 0, 0, 0, 0.0, paths, [len(shard) for shard in shards], "", "")
    corpus = Corpus("digest", Vocabulary("", "", 500_000), languages)

    def make(*overrides, after=None):
        settings = {"data": {"text": "unused", "alpha": 0.7}, "train": {"steps": 700, "batch_size": 6, "seq_len": 11}}
        job = load_job(settings, overrides)
        return Stream(cache, corpus, extended(after.plan, job) if after else first_plan(job, corpus))

    return make


def unmasked(batch):
    rows, targets = batch.tokens.copy(), batch.labels != IGNORED
    rows[np.nonzero(targets)[0], batch.positions[targets]] = batch.labels[targets]
    return rows


def rows_by_language(stream):
    rows = np.concatenate([unmasked(batch) for batch in stream.batches(0)])
    return {code: rows[(rows[:, 1] >= first) & (rows[:, 1] < first + SIZES[code])] for code, first in FIRST_ID.items()}


def same(first, second):
    return all(
        np.array_equal(a, b) for one, other in zip(first, second, strict=True) for a, b in zip(one, other, strict=True)
    )


@pytest.mark.parametrize("alpha", [0, 0.3, 0.7])
def test_shares_match_the_formula_even_below_one_row_a_batch(stream_of, alpha):
    rows = rows_by_language(stream_of(f"data.alpha={alpha}"))
    for code, size in SIZES.items():
        assert len(rows[code]) == pytest.approx(4200 * size**alpha / sum(n**alpha for n in SIZES.values()), abs=1)
    assert len(rows["rare"]) > 0


def test_alpha_can_count_lines(stream_of):
    assert stream_of("data.unit=lines").plan.phases[0].shares == pytest.approx(dict.fromkeys(SIZES, 1 / 3))


def test_rows_are_stretches_of_one_language_visited_equally_often(stream_of):
    for code, rows in rows_by_language(
        stream_of("data.alpha=0", "train.steps=900", after=stream_of("data.alpha=0"))
    ).items():
        places = rows[:, 1:] - FIRST_ID[code]
        assert (rows[:, 0] == 0).all()
        assert (np.diff(places) % SIZES[code] == 1).all()
        visits = np.bincount(places[:, 0] // 10, minlength=SIZES[code] // 10)
        assert visits.max() - visits.min() <= 1


def test_every_step_mixes_languages_evenly(stream_of):
    plan = stream_of("data.alpha=0.3", "train.batch_size=64").plan
    counts = np.array([np.bincount(step, minlength=3) for step in plan.span(300).languages])
    assert np.abs(counts - 64 * np.array(list(plan.phases[0].shares.values()))).max() < 2
    assert (plan.rows_before(300) - plan.rows_before(256) == counts[:44].sum(0)).all()


@pytest.mark.parametrize("ranks", [2, 4, 6])
def test_ranks_together_get_the_batch_of_one(stream_of, ranks):
    stream = stream_of("train.steps=300")
    shares = zip(*(replace(stream, rank=rank, ranks=ranks).batches(0) for rank in range(ranks)), strict=True)
    assert same(([np.concatenate(parts) for parts in zip(*step, strict=True)] for step in shares), stream.batches(0))


@pytest.mark.parametrize("step", [1, 255, 256, 699])
def test_the_stream_can_be_entered_at_any_step(stream_of, step):
    assert same(stream_of().batches(step), itertools.islice(stream_of().batches(0), step, None))


def test_going_on_leaves_the_past_alone(stream_of):
    first = stream_of()
    longer = stream_of("train.steps=1000", after=first)
    assert same(first.batches(0), itertools.islice(longer.batches(0), 700))
    assert [first.plan.lr(step) for step in range(700)] == [longer.plan.lr(step) for step in range(700)]
    assert len(list(longer.batches(700))) == 300


def test_the_seed_changes_rows_and_masks(stream_of):
    first, second = (next(stream_of(f"train.seed={seed}").batches(0)) for seed in (0, 1))
    assert (unmasked(first)[0] != unmasked(second)[0]).any()
    assert (first.positions != second.positions).any()


def test_a_span_far_into_a_run_reads_only_its_own_rows(stream_of, monkeypatch):
    stream, sizes, read = replace(stream_of("train.steps=2000000"), rank=1, ranks=2), [], Cache.read
    monkeypatch.setattr(Cache, "read", lambda *call: sizes.append(call[-1]) or read(*call))
    rows = sum(len(batch.tokens) for batch in stream.span_batches(1_000_000))
    assert 0.9 * rows * 10 * 4 < sum(sizes) <= rows * 10 * 4


def test_a_short_run_draws_from_all_over_a_language(stream_of):
    starts = np.sort(rows_by_language(stream_of("train.steps=100"))["big"][:, 1])
    assert (np.diff(starts) > 10).mean() > 0.9


def test_a_stored_plan_keeps_its_batches(stream_of):
    """Runs resume from a plan and a step alone. If this digest changes, the stored format needs a new version."""
    batches = stream_of("train.batch_size=64").span_batches(300)
    assert (
        hashlib.sha256(b"".join(part.tobytes() for batch in batches for part in batch)).hexdigest()[:16]
        == "1f037e0f73d963cb"
    )


def test_a_missing_shard_is_named(stream_of, tmp_path):
    with pytest.raises(Damaged, match="missing or cut short"):
        next(replace(stream_of(), cache=Cache(Location.of(tmp_path))).batches(0))


@seeded
@given(st.lists(st.integers(1, 50), min_size=1, max_size=8))
def test_the_quota_is_handing_out_rows_one_by_one(weights):
    shares, counts = np.array(weights) / sum(weights), np.zeros(len(weights), int)
    for total in range(150):
        assert quota(shares, total).tolist() == counts.tolist()
        counts[np.argmin((counts + 0.5) / shares)] += 1


@seeded
@given(st.integers(1, 5000), st.integers(1, 64), st.integers(0, 2**64 - 1), st.integers(0, 10**6))
def test_each_pass_is_a_permutation(rows, chunk_rows, key, number):
    assert sorted(shuffled_rows(np.arange(rows) + number * rows, rows, chunk_rows, key)) == list(range(rows))


def test_passes_are_shuffled_anew_and_without_bias():
    passes = shuffled_rows(np.arange(20 * 4000), 20, 100, 7).reshape(4000, 20)
    assert len({tuple(order) for order in passes}) == 4000
    steps = Counter((np.diff(passes) % 20).ravel())
    assert max(steps.values()) < 1.15 * min(steps.values())
