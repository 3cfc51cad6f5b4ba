"""Apply BPE's merges to words: with fastBPE if it is installed, and else in Python, to the same pieces.

fastBPE is faster, so preparing a corpus requires it. But plain pip cannot build it, so a trained model does without.
"""

import importlib.util
import os
import tempfile
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

WORD_END = "</w>"
CONTINUED = "@@"

Pair = tuple[str, str]
Splitter = Callable[[list[str]], list[str]]  # Gives each word's pieces with spaces between them, as in "lo@@ w".


def splitter(pairs: Sequence[Pair]) -> Splitter:
    """Return the quickest splitter at hand for these merges, which are in the order in which they were learned."""
    return fastbpe_splitter(pairs) if importlib.util.find_spec("fastBPE") else python_splitter(pairs)


def fastbpe_splitter(pairs: Sequence[Pair]) -> Splitter:
    """fastBPE reads its codes only from a path, and reports that it did on the process's standard error."""
    import fastBPE

    with tempfile.TemporaryDirectory() as folder, Path(os.devnull).open("w") as nowhere:
        codes = Path(folder, "codes")
        codes.write_bytes("".join(f"{left} {right} 0\n" for left, right in pairs).encode())
        stderr = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            return fastBPE.fastBPE(str(codes)).apply
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def python_splitter(pairs: Sequence[Pair]) -> Splitter:
    """A word starts as its characters. The earliest merge that fits is applied throughout it, until none fits."""
    ranks = {pair: rank for rank, pair in enumerate(pairs)}

    def split(word: str) -> str:
        symbols = [*word[:-1], word[-1] + WORD_END]
        while fitting := ranks.keys() & pairwise(symbols):
            symbols = _merged(symbols, min(fitting, key=ranks.__getitem__))
        return f"{CONTINUED} ".join(symbols).removesuffix(WORD_END)

    return lambda words: [split(word) for word in words]


def _merged(symbols: list[str], pair: Pair) -> list[str]:
    """Join the pair wherever it stands, from left to right."""
    left, right = pair
    merged: list[str] = []
    for symbol in symbols:
        if symbol == right and merged and merged[-1] == left:
            merged[-1] = left + right
        else:
            merged.append(symbol)
    return merged
