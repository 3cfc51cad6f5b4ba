import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xlm_models.batch import IGNORED
from xlm_models.masking import mask_tokens
from xlm_models.tokenizers import SpecialIds

IDS = SpecialIds.xlm_r(5000)


def rows_of(count, length):
    rng = np.random.default_rng(0)
    rows = rng.integers(IDS.words.start, IDS.words.stop, (count, length))
    rows[rng.random(rows.shape) < 0.1] = IDS.eos
    rows[:, 0] = IDS.bos
    rows[::2, -3:] = IDS.pad
    return rows


@pytest.mark.parametrize(("length", "rate"), [(16, 0.15), (128, 0.15), (128, 0.4)])
def test_the_rate_and_80_10_10_hold(length, rate):
    rows = rows_of(1_000_000 // length, length)
    batch = mask_tokens(rows, IDS, [1], rate=rate)
    targets = batch.labels != IGNORED
    shown = np.take_along_axis(batch.tokens, batch.positions, 1)[targets]
    labels = batch.labels[targets]
    assert targets.sum() / (rows >= IDS.words.start).sum() == pytest.approx(rate, abs=0.001)
    random = shown[(shown != IDS.mask) & (shown != labels)]
    shares = [(shown == IDS.mask).mean(), len(random) / len(shown), (shown == labels).mean()]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.004)
    assert IDS.words.start <= random.min() < 10 and 4990 < random.max() < IDS.words.stop
    by_place = np.bincount(batch.positions[targets])[1:-3]
    assert by_place.std() < 2 * by_place.mean() ** 0.5


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(8, 70), st.integers(0, 9), st.integers(0, 2**40), st.floats(0.01, 0.99))
def test_targets_restore_the_row_and_ignore_how_the_batch_is_split(length, cut, seed, rate):
    rows = rows_of(10, length)
    batch = mask_tokens(rows, IDS, [seed], rate=rate)
    restored = batch.tokens.copy()
    targets = batch.labels != IGNORED
    restored[np.nonzero(targets)[0], batch.positions[targets]] = batch.labels[targets]
    assert (restored == rows).all()
    assert (batch.labels[targets] >= IDS.words.start).all()
    from_cut = mask_tokens(rows[cut:], IDS, [seed], cut, rate)
    for whole, part in zip(batch.arrays().values(), from_cut.arrays().values(), strict=True):
        assert (whole[cut:] == part).all()
