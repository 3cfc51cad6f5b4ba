"""Shuffle a language's rows anew in each pass, as a pure function of an index. No order is ever stored."""

import numpy as np

_LEAST_CHUNKS = 256  # Rows move in chunks, so that reads are long. A small language gets smaller chunks.
_ROUNDS = 6


def mix(values: np.ndarray) -> np.ndarray:
    """Hash unsigned 64-bit integers, with SplitMix64's finaliser."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def permute(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Return where each index lands in the permutation of range(size) that its key picks.

    A Feistel network permutes the next power of four; what lands outside goes through it again.
    """
    half = max(1, -(-(size - 1).bit_length() // 2))
    low = np.uint64((1 << half) - 1)
    values: np.ndarray = indices.astype(np.uint64)
    pending: np.ndarray = np.arange(len(values))
    while len(pending):
        key = keys[pending]
        left, right = np.divmod(values[pending], low + 1)
        for round_ in range(_ROUNDS):
            left, right = right, left ^ (mix(key + (right << 8) + np.uint64(round_)) & low)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def shuffled_rows(visits: np.ndarray, rows: int, chunk_rows: int, key: int) -> np.ndarray:
    """Return the row that each of a language's visits reads. Visits 0 to rows - 1 are the first pass, and so on."""
    chunk = max(1, min(chunk_rows, rows // _LEAST_CHUNKS))
    passes, places = np.divmod(visits, rows)
    keys = mix(mix(passes.astype(np.uint64)) + np.uint64(key))
    chunks, within = np.divmod(places, chunk)
    whole = chunks < rows // chunk
    chunks[whole] = permute(chunks[whole], rows // chunk, keys[whole])
    # Each pass also turns the rows by its own amount, which moves the chunks' borders and the remainder.
    return (chunks * chunk + within + (keys % np.uint64(rows)).astype(np.int64)) % rows
