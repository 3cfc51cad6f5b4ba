from dataclasses import replace

import numpy as np

from xlm_models.batch import IGNORED


def unmasked(batch):
    rows, targets = batch.tokens.copy(), batch.labels != IGNORED
    if batch.positions is not None:
        rows[np.nonzero(targets)[0], batch.positions[targets]] = batch.labels[targets]
    return rows


def joined(shares):
    """The ranks' batches as one."""
    return replace(
        shares[0], **{name: np.concatenate([s.arrays()[name] for s in shares]) for name in shares[0].arrays()}
    )


def same(first, second):
    return all(
        np.array_equal(value, getattr(other, name))
        for one, other in zip(first, second, strict=True)
        for name, value in vars(one).items()
    )
