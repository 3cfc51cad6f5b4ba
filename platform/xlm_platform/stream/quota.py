"""Turn shares into whole rows, by a cumulative quota, so that a rare language is never rounded away."""

import numpy as np


@np.errstate(divide="ignore")  # A language with no share is never due.
def quota(shares: np.ndarray, total: int) -> np.ndarray:
    """Count each language's rows among the first `total`. No count ever falls as `total` grows.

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
    """Return the language of each row [steps, lanes], with every language's `counts` spread evenly over the steps.

    A step is sorted by language. That changes no update, and leaves each rank few languages and long reads.
    """
    languages = np.repeat(np.arange(len(counts), dtype=np.uint16), counts)  # NumPy has a radix sort for 16 bits.
    first_rows = counts.cumsum() - counts
    number_in_language = np.arange(len(languages)) - first_rows[languages]
    due = (number_in_language + 0.5) / counts[languages]
    in_order = languages[np.argsort(due, kind="stable")]
    return np.sort(in_order.reshape(steps, -1), axis=1)
