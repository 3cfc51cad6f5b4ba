"""Masked language modelling: which tokens become targets, and what the model sees in their place.

NumPy alone, so that the processes that make batches never import torch.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from xlm_models.tokenizers import SpecialIds

IGNORED = -100
MASK_RATE = 0.15
MASKED, RANDOMISED = 0.8, 0.1  # Of the targets. The rest stay as they are.

Array = TypeVar("Array")


class Batch(NamedTuple, Generic[Array]):
    """Every row has the same number T of target slots, so that shapes are static."""

    tokens: Array  # [B, L], as the model sees them
    positions: Array  # [B, T], where the targets are
    labels: Array  # [B, T], the true tokens there, or IGNORED in a spare slot


def target_slots(seq_len: int, rate: float) -> int:
    return math.ceil(rate * (seq_len - 1))  # A row's first token is <s>, and never a target.


def mask_tokens(
    rows: np.ndarray, ids: SpecialIds, key: Sequence[int], first_row: int = 0, rate: float = MASK_RATE
) -> Batch[np.ndarray]:
    """Choose `rate` of each row's words as targets, rounding up or down at random, and corrupt them 80/10/10.

    A row's draws depend only on `key` and on its index in the whole batch, of which `rows` starts at `first_row`.
    """
    length = rows.shape[1]
    slots = target_slots(length, rate)
    per_row = length + 2 * slots + 1
    draws = np.random.Generator(np.random.PCG64(list(key)).advance(first_row * per_row)).random((len(rows), per_row))
    order, action, word, rounding = np.split(draws, [length, length + slots, length + 2 * slots], axis=1)

    eligible = (rows != ids.bos) & (rows != ids.eos) & (rows != ids.pad)
    used = np.arange(slots) < np.floor(rate * eligible.sum(1, keepdims=True) + rounding)
    positions = np.argsort(order - eligible, axis=1)[:, :slots]
    originals = np.take_along_axis(rows, positions, axis=1)

    random_words = ids.words.start + (word * len(ids.words)).astype(rows.dtype)
    shown = np.select(
        [~used, action < MASKED, action < MASKED + RANDOMISED], [originals, ids.mask, random_words], originals
    )
    tokens = rows.copy()
    np.put_along_axis(tokens, positions, shown, axis=1)
    return Batch(tokens, positions.astype(rows.dtype), np.where(used, originals, IGNORED))
