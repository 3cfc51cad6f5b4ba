"""Hidden spans and their context, fixed in characters, so that every vocabulary is asked the same."""

import itertools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xlm_models.tokenizers.words import JOINERS, is_letter_or_mark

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
    words = []
    for line in lines:
        words += [(line, start, end) for start, end in _words(line)]
    drawn = np.random.default_rng(0).permutation(len(words))[:count]
    return [_with_context(*words[index]) for index in np.sort(drawn)]


def spans_by_language(texts: Mapping[str, Sequence[str]], count: int) -> dict[str, list[Span]]:
    """Draw `count` spans of each language. A language with no words is left out."""
    by_language = {code: choose_spans(lines, count) for code, lines in texts.items()}
    return {code: spans for code, spans in by_language.items() if spans}


def _with_context(line: str, start: int, end: int) -> Span:
    """Make a span of a word. Where its context is cut from a longer line, the half word at the cut is dropped."""
    before = line[max(0, start - CONTEXT) : start]
    is_cut_before = start > CONTEXT
    if is_cut_before and " " in before[:_LONGEST_WORD]:
        before = before.partition(" ")[2] or before[-1]
    after = line[end : end + CONTEXT]
    is_cut_after = end + CONTEXT < len(line)
    if is_cut_after and " " in after[-_LONGEST_WORD:]:
        after = after.rpartition(" ")[0]
    return Span(before, line[start:end], after)


def _words(line: str) -> Iterator[tuple[int, int]]:
    """Yield where each word starts and ends. A long run of letters counts as several words."""
    start = 0
    for is_word, run in itertools.groupby(line, _is_in_word):
        run_end = start + len(list(run))
        while is_word and start < run_end:
            end = _word_end(line, start, run_end)
            yield start, end
            start = end
        start = run_end


def _is_in_word(character: str) -> bool:
    return is_letter_or_mark(character) or character in JOINERS


def _word_end(line: str, start: int, run_end: int) -> int:
    """Return where the word at `start` ends, within a run of letters. A mark stays with its letter."""
    script = unicodedata.name(line[start], "").partition(" ")[0]
    end = min(run_end, start + _UNSPACED.get(script, _LONGEST_WORD))
    while end < run_end and unicodedata.category(line[end])[0] == "M":
        end += 1
    return end
