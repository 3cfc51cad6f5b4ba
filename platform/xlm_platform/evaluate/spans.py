"""Hidden spans and their context, fixed in characters, so that every vocabulary is asked the same."""

import itertools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xlm_models.tokenizers.words import JOINERS

CONTEXT = 48  # Characters on each side. With the span, that fits in 128 tokens even a character at a time.
_LONGEST_WORD = 24
# Scripts without spaces, by how their letters' Unicode names begin, and the letters that stand in for a word.
_UNSPACED = {"CJK": 2, "HIRAGANA": 2, "KATAKANA": 3, "THAI": 4, "LAO": 4, "KHMER": 4, "MYANMAR": 4}


@dataclass(frozen=True)
class Span:
    before: str
    text: str
    after: str


def choose_spans(lines: Sequence[str], count: int) -> list[Span]:
    """Draw words, each as likely as any other, and return them in the order of the text."""
    lines = [" ".join(unicodedata.normalize("NFKC", line).split()) for line in lines]
    places = [(line, *place) for line in lines for place in _words(line)]
    spans = []
    for index in np.sort(np.random.default_rng(0).permutation(len(places))[:count]):
        line, start, end = places[index]
        before, after = line[max(0, start - CONTEXT) : start], line[end : end + CONTEXT]
        if start > CONTEXT and " " in before[:_LONGEST_WORD]:  # Not half a word.
            before = before.partition(" ")[2] or before[-1]
        if end + CONTEXT < len(line) and " " in after[-_LONGEST_WORD:]:
            after = after.rpartition(" ")[0]
        spans.append(Span(before, line[start:end], after))
    return spans


def spans_by_language(texts: Mapping[str, Sequence[str]], count: int) -> dict[str, list[Span]]:
    return {code: own for code, lines in texts.items() if (own := choose_spans(lines, count))}


def _words(line: str) -> Iterator[tuple[int, int]]:
    start = 0
    for is_word, run in itertools.groupby(line, lambda c: unicodedata.category(c)[0] in "LM" or c in JOINERS):
        end = start + len(list(run))
        while is_word and start < end:
            stop = min(end, start + _UNSPACED.get(unicodedata.name(line[start], "").partition(" ")[0], _LONGEST_WORD))
            while stop < end and unicodedata.category(line[stop])[0] == "M":
                stop += 1
            yield start, stop
            start = stop
        start = end
