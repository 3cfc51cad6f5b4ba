"""Text to words, as XLM has it: Moses' rules for English on every language, and segmenters for Chinese and Thai.

An exported model may carry this file, so it imports nothing of ours.
"""

import functools
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable

JOINERS = "\u200c\u200d"
_WORD_BREAK = "\u200b"  # How Khmer, Lao and Burmese mark words.
_HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af]+")
_THAI = re.compile("[\u0e01-\u0e3a\u0e40-\u0e4e]+")
_BREAKS = re.compile("[\t-\r\x1c-\x1f\x85]")


class Words:
    """By default, the words of transformers' XLMTokenizer.

    That one drops joiners, cuts words at marks and at letters that Moses does not know, and segments nothing.
    `all_scripts` mends those. `lowercase` also strips accents, and is only for published models that did so.
    """

    def __init__(self, all_scripts: bool = False, lowercase: bool = False) -> None:
        from sacremoses import MosesPunctNormalizer, MosesTokenizer

        self.all_scripts, self.lowercase = all_scripts, lowercase
        self._punctuation = MosesPunctNormalizer(pre_replace_unicode_punct=True)
        self._moses = moses = MosesTokenizer()
        self.lower, self.letters = frozenset(moses.IsLower), frozenset(moses.IsAlnum)
        # sacremoses builds these two sets anew at every full stop.
        alphabetic = frozenset(moses.IsAlpha)
        moses.islower, moses.isanyalpha = self.lower.issuperset, lambda text: not alphabetic.isdisjoint(text)
        if all_scripts:
            letters = character_class(self.letters | _all_letters())
            moses.PAD_NOT_ISALNUM = re.compile(rf"([^{letters}\s.'`,-])"), r" \1 "

    def __call__(self, text: str) -> list[str]:
        text = self._punctuation.normalize(prepared(text.replace(_WORD_BREAK, " ") if self.all_scripts else text))
        if not text.isprintable():
            kept = JOINERS if self.all_scripts else ""
            text = "".join(c for c in text if c in kept or unicodedata.category(c)[0] != "C")
        text = self._moses.tokenize(text, escape=False, return_str=True)
        if self.all_scripts:
            text = _THAI.sub(_segmented(_cut_thai), _HAN.sub(_segmented(_cut_chinese), text))
        if self.lowercase:
            text = "".join(c for c in unicodedata.normalize("NFD", text.lower()) if unicodedata.category(c) != "Mn")
        return text.split()

    def mishandles(self, character: str) -> bool:
        """Whether this character needs `all_scripts`. Most marks do, since Unicode can write them two ways."""
        is_letter = unicodedata.category(character)[0] in "LM"
        return (
            character in JOINERS + _WORD_BREAK
            or bool(_THAI.match(character))
            or (is_letter and (character not in self.letters or unicodedata.combining(character) not in (0, 9)))
        )


def prepared(text: str) -> str:
    """One line of composed text."""
    return _BREAKS.sub(" ", unicodedata.normalize("NFC", text))


def character_class(characters: Iterable[str]) -> str:
    """What goes between a regular expression's brackets."""
    points = set(map(ord, characters))
    firsts, lasts = (sorted(point for point in points if point + side not in points) for side in (-1, 1))
    return "".join(f"{re.escape(chr(a))}-{re.escape(chr(b))}" for a, b in zip(firsts, lasts, strict=True))


@functools.cache
def _all_letters() -> frozenset[str]:
    every = map(chr, range(min(sys.maxunicode, 0x33000)))
    return frozenset(c for c in every if unicodedata.category(c)[0] in "LM") | frozenset(JOINERS)


def _segmented(cut: Callable[[str], list[str]]) -> Callable[[re.Match[str]], str]:
    return lambda match: f" {' '.join(cut(match[0]))} "


def _cut_chinese(text: str) -> list[str]:
    import rjieba

    return rjieba.cut(text)


def _cut_thai(text: str) -> list[str]:
    os.environ.setdefault("PYTHAINLP_READ_ONLY", "1")  # Or it makes a folder in the user's home.
    from pythainlp.tokenize.newmm import segment

    return segment(text, safe_mode=len(text) > 500)  # Its search grows steeply on long ambiguous runs.
