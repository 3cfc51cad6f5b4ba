"""Which characters get an id of their own, so that no language's letters are left to a sample's luck."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from xlm_models.config import VocabularyKind
from xlm_models.errors import UserError

COVERAGE = 0.9995  # Of each language's characters, when the corpus has too many to keep them all.


def count_characters(lines: Sequence[str], kind: VocabularyKind = "unigram") -> Counter[str]:
    """In the Unicode form that this kind of vocabulary reads."""
    text = "".join(unicodedata.normalize("NFKC" if kind == "unigram" else "NFC", line) for line in lines)
    counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
    return Counter({chr(point): int(counts[point]) for point in np.flatnonzero(counts)})


def choose_alphabet(
    characters: Mapping[str, Counter[str]], normalise: Callable[[str], str], size: int, reserved: int, ids_each: int = 1
) -> set[str]:
    """Every character of every language, if that leaves half of the vocabulary for longer pieces.

    Otherwise the rarest go, but each language keeps those that make up COVERAGE of its own text.
    """
    needed: set[str] = set()
    weight: dict[str, float] = {}
    normalised = functools.cache(normalise)
    for raw in characters.values():
        counts: Counter[str] = Counter()
        for character, count in raw.items():
            counts.update(dict.fromkeys(normalised(character), count))
        covered, total = 0, counts.total()
        for character, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
            if covered < COVERAGE * total:
                needed.add(character)
            covered += count
            weight[character] = weight.get(character, 0) + count / total
    if size < (least := ids_each * len(needed) + reserved):
        raise UserError(
            f"A vocabulary of {size:,} is too small for this text's {len(needed):,} letters and signs. "
            f"Set vocab.size to at least {least:,}, and better to {2 * ids_each * len(weight) + reserved:,} or more."
        )
    others = sorted(weight.keys() - needed, key=lambda character: (-weight[character], character))
    return needed | set(others[: max(0, (size - reserved) // (2 * ids_each) - len(needed))])
