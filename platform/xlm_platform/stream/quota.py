"""Turn shares into whole rows, by a cumulative quota, so that a rare language is never rounded away."""

import numpy as np


@np.errstate(divide="ignore")  # A language with no share is never due.
def quota(shares: np.ndarray, total: int) -> np.ndarray:
    """How many of the first `total` rows each language has. No count ever falls as `total` grows.

    This is Webster's method: a language's k-th row is due at time (k + ½) / share, and the earliest rows are taken.
    """
    counts = np.floor(shares * total + 0.5).astype(np.int64)
    while counts.sum() < total:
        counts[np.argmin((counts + 0.5) / shares)] += 1
    while counts.sum() > total:
        latest = ((counts - 0.5) / shares)[::-1]  # Of rows due together, the last language's came last.
        counts[len(counts) - 1 - np.argmax(latest)] -= 1
    return counts


def spread(counts: np.ndarray, steps: int) -> np.ndarray:
    """The language of each row [steps, lanes], with every language's `counts` spread evenly over the steps.

    A step is sorted by language. That changes no update, and leaves each rank few languages and long reads.
    """
    languages = np.repeat(np.arange(len(counts), dtype=np.uint16), counts)  # NumPy has a radix sort for 16 bits.
    due = (np.arange(len(languages)) - (counts.cumsum() - counts)[languages] + 0.5) / counts[languages]
    return np.sort(languages[np.argsort(due, kind="stable")].reshape(steps, -1), axis=1)
