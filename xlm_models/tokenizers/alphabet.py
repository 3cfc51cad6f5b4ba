"""Which characters get an id of their own, so that no language's letters are left to a sample's luck."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from xlm_models.config import VocabularyKind
from xlm_models.errors import UserError

COVERAGE = 0.9995  # Of each language's characters, when the corpus has too many to keep them all.


def count_characters(lines: Sequence[str], kind: VocabularyKind = "unigram") -> Counter[str]:
    """Count the characters in the Unicode form that this kind of vocabulary reads."""
    form: Literal["NFKC", "NFC"] = "NFKC" if kind == "unigram" else "NFC"
    text = "".join(unicodedata.normalize(form, line) for line in lines)
    counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
    return Counter({chr(point): int(counts[point]) for point in np.flatnonzero(counts)})


def choose_alphabet(
    characters: Mapping[str, Counter[str]], normalise: Callable[[str], str], size: int, reserved: int, ids_each: int = 1
) -> set[str]:
    """Choose every character of every language, if that leaves half of the vocabulary for longer pieces.

    Otherwise the rarest go, but each language keeps those that make up COVERAGE of its own text. Of the vocabulary's
    `size` ids, `reserved` are special, and a character takes `ids_each`.
    """
    needed: set[str] = set()
    weight: dict[str, float] = {}  # The sum of a character's shares of each language.
    normalised = functools.cache(normalise)
    for raw_counts in characters.values():
        counts: Counter[str] = Counter()
        for character, count in raw_counts.items():
            counts.update(dict.fromkeys(normalised(character), count))
        total = counts.total()
        covered = 0
        for character in _commonest_first(counts):
            if covered < COVERAGE * total:
                needed.add(character)
            covered += counts[character]
            weight[character] = weight.get(character, 0) + counts[character] / total

    least_size = ids_each * len(needed) + reserved
    if size < least_size:
        ample_size = 2 * ids_each * len(weight) + reserved
        raise UserError(
            f"A vocabulary of {size:,} is too small for this text's {len(needed):,} letters and signs. "
            f"Set vocab.size to at least {least_size:,}, and better to {ample_size:,} or more."
        )
    most_characters = (size - reserved) // (2 * ids_each)
    room = max(0, most_characters - len(needed))
    others = [character for character in _commonest_first(weight) if character not in needed]
    return needed | set(others[:room])


def _commonest_first(weights: Mapping[str, float]) -> list[str]:
    """Sort characters by falling weight. Ties go by code point, so that the choice repeats."""
    return sorted(weights, key=lambda character: (-weights[character], character))
