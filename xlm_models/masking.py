"""MLM, CLM and TLM: which tokens become targets, and what the model sees.

NumPy alone, so that the processes that make batches never import torch.
"""

import functools
import math
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xlm_models.batch import IGNORED, Batch
from xlm_models.objectives import MASK_RATE, OBJECTIVES
from xlm_models.tokenizers import SpecialIds

MASKED, RANDOMISED = 0.8, 0.1  # Of the targets. The rest stay as they are.
PAIR_OPENERS = 2  # Each half of a pair gets a token in front.


def target_slots(seq_len: int, rate: float) -> int:
    return math.ceil(rate * seq_len)


def rarity_weights(counts: np.ndarray, alpha: float) -> np.ndarray:
    """XLM's weights for the choice of targets: count^-α, with α = 0.5 in the paper."""
    return np.maximum(counts, 1) ** -float(alpha)


def mask_tokens(
    rows: np.ndarray,
    ids: SpecialIds,
    key: Sequence[int],
    first_row: int = 0,
    rate: float = MASK_RATE,
    weights: np.ndarray | None = None,
) -> Batch[np.ndarray]:
    """MLM: choose `rate` of each row's words as targets, rounding up or down at random, and corrupt them 80/10/10.

    With `weights` [V], targets are drawn in proportion to them, without replacement. A row's draws depend only on
    `key` and on its index in the whole batch, of which `rows` starts at `first_row`.
    """
    length = rows.shape[1]
    slots = target_slots(length, rate)
    per_row = length + 2 * slots + 1
    draws = np.random.Generator(np.random.PCG64(list(key)).advance(first_row * per_row)).random((len(rows), per_row))
    order, action, word, rounding = np.split(draws, [length, length + slots, length + 2 * slots], axis=1)
    if weights is not None:  # Exponential clocks that run at those rates. The first to ring are the targets.
        order = -np.log1p(-order) / weights[rows]

    eligible = (rows != ids.bos) & (rows != ids.eos) & (rows != ids.pad)
    used = np.arange(slots) < np.floor(rate * eligible.sum(1, keepdims=True) + rounding)
    positions = np.argsort(np.where(eligible, order, order + 1e30 * (1 + np.arange(length))), axis=1)[:, :slots]
    originals = np.take_along_axis(rows, positions, axis=1)

    random_words = ids.words.start + (word * len(ids.words)).astype(rows.dtype)
    random_words -= random_words == ids.mask  # In an extended vocabulary it lies among the words.
    shown = np.select(
        [~used, action < MASKED, action < MASKED + RANDOMISED], [originals, ids.mask, random_words], originals
    )
    tokens = rows.copy()
    np.put_along_axis(tokens, positions, shown, axis=1)
    return Batch(tokens, positions.astype(rows.dtype), labels=np.where(used, originals, IGNORED))


def next_tokens(rows: np.ndarray, ids: SpecialIds) -> Batch[np.ndarray]:
    """CLM: each position sees those before it and predicts the next, be it </s>."""
    labels = np.pad(rows[:, 1:], ((0, 0), (0, 1)), constant_values=ids.pad)
    return Batch(rows, labels=np.where(labels == ids.pad, IGNORED, labels), causal=True)


@dataclass(frozen=True)
class Pairs:
    """TLM's rows [B, L]: `</s> source </s> </s> target </s>`, then padding. XLM-R's ids open a row with <s>."""

    rows: np.ndarray
    second: np.ndarray  # True from the token that opens the target.
    swapped: np.ndarray  # [B]

    @classmethod
    def of(cls, stored: np.ndarray, swapped: np.ndarray, ids: SpecialIds) -> "Pairs":
        """From rows [B, L - 2] of `a </s> b </s>` and padding. Where `swapped`, b is the source."""
        total = (stored != ids.pad).sum(1, keepdims=True)
        first_side = (stored == ids.eos).argmax(1, keepdims=True) + 1
        source = np.where(swapped[:, None], total - first_side, first_side)
        columns = np.arange(stored.shape[1] + PAIR_OPENERS)
        second = columns > source
        rows = np.take_along_axis(stored, (columns - 1 - second + swapped[:, None] * first_side) % total, axis=1)
        rows[:, 0] = ids.bos
        rows[columns == source + 1] = ids.eos
        rows[columns >= total + PAIR_OPENERS] = ids.pad
        return cls(rows, second, swapped)

    @property
    def sides(self) -> np.ndarray:
        """[B, L]: 0 on a and 1 on b."""
        return (self.second ^ self.swapped[:, None]).astype(np.int32)

    def batch(self, masked: Batch[np.ndarray], ids: SpecialIds, languages: np.ndarray | None) -> Batch[np.ndarray]:
        """TLM, from these rows with both halves masked. `languages` [B, 2] embeds a and b, if the model can.

        Positions restart at the target only then. With nothing else to tell the halves apart, two masks at one place
        would be the same token to the model.
        """
        batch = replace(masked, real=self.rows != ids.pad)
        if languages is None:
            return batch
        places = np.arange(self.rows.shape[1]) - self.second * (~self.second).sum(1, keepdims=True)
        return replace(batch, languages=np.take_along_axis(languages, self.sides, 1), places=places.astype(np.int32))


@dataclass(frozen=True)
class StoredRows:
    """Some rows of one step as they are stored, with all that an objective needs to make its batch of them."""

    tokens: np.ndarray  # [B, L]
    ids: SpecialIds
    key: Sequence[int]  # It seeds the choice of targets.
    first_row: int = 0  # Where these rows start in the whole batch.
    mask_rate: float = MASK_RATE
    mask_weights: np.ndarray | None = None  # [V]
    languages: np.ndarray | None = None  # [B, 1], or [B, 2] for pairs: rows of the language embeddings.
    swapped: np.ndarray | None = None  # [B]: whether a pair is turned around.

    def masked(self, tokens: np.ndarray) -> Batch[np.ndarray]:
        return mask_tokens(tokens, self.ids, self.key, self.first_row, self.mask_rate, self.mask_weights)


def masked_text(rows: StoredRows) -> Batch[np.ndarray]:
    return replace(rows.masked(rows.tokens), languages=rows.languages)


def shifted_text(rows: StoredRows) -> Batch[np.ndarray]:
    return replace(next_tokens(rows.tokens, rows.ids), languages=rows.languages)


def masked_pairs(rows: StoredRows) -> Batch[np.ndarray]:
    swapped = np.zeros(len(rows.tokens), bool) if rows.swapped is None else rows.swapped
    pairs = Pairs.of(rows.tokens, swapped, rows.ids)
    return pairs.batch(rows.masked(pairs.rows), rows.ids, rows.languages)


def make_batch(objective: str, rows: StoredRows) -> Batch[np.ndarray]:
    """Make a batch with the function that the objective's entry in OBJECTIVES names."""
    return replace(_batch_function(objective)(rows), objective=objective)


@functools.cache
def _batch_function(objective: str) -> Callable[[StoredRows], Batch[np.ndarray]]:
    return pkgutil.resolve_name(OBJECTIVES[objective].batch)
