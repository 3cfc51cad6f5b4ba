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
_NOT_COMBINING = 0  # Two of Unicode's combining classes.
_VIRAMA = 9


class Words:
    """Cut a text into words: by default, into those of transformers' XLMTokenizer.

    That one drops joiners, cuts words at marks and at letters that Moses does not know, and segments nothing.
    `all_scripts` mends those. `lowercase` also strips accents, and is only for published models that did so.
    """

    def __init__(self, all_scripts: bool = False, lowercase: bool = False) -> None:
        from sacremoses import MosesPunctNormalizer, MosesTokenizer

        self.all_scripts = all_scripts
        self.lowercase = lowercase
        self._punctuation = MosesPunctNormalizer(pre_replace_unicode_punct=True)
        self._moses = MosesTokenizer()
        self.lower = frozenset(self._moses.IsLower)
        self.letters = frozenset(self._moses.IsAlnum)
        # sacremoses' own two methods build their sets anew at every full stop.
        alphabetic = frozenset(self._moses.IsAlpha)
        self._moses.islower = self.lower.issuperset
        self._moses.isanyalpha = lambda text: not alphabetic.isdisjoint(text)
        if all_scripts:
            letters = character_class(self.letters | _all_letters())
            self._moses.PAD_NOT_ISALNUM = (re.compile(rf"([^{letters}\s.'`,-])"), r" \1 ")

    def __call__(self, text: str) -> list[str]:
        if self.all_scripts:
            text = text.replace(_WORD_BREAK, " ")
        text = self._punctuation.normalize(prepared(text))
        if not text.isprintable():
            text = _without_controls(text, kept=JOINERS if self.all_scripts else "")
        text = self._moses.tokenize(text, escape=False, return_str=True)
        if self.all_scripts:
            text = _HAN.sub(_segmented(_cut_chinese), text)
            text = _THAI.sub(_segmented(_cut_thai), text)
        if self.lowercase:
            text = _without_accents(text.lower())
        return text.split()

    def mishandles(self, character: str) -> bool:
        """Tell whether this character needs `all_scripts`. Most marks do, since Unicode can write them two ways."""
        if character in JOINERS + _WORD_BREAK or _THAI.match(character):
            return True
        if not is_letter_or_mark(character):
            return False
        return character not in self.letters or unicodedata.combining(character) not in (_NOT_COMBINING, _VIRAMA)


def prepared(text: str) -> str:
    """Return the text as one line, in Unicode's composed form."""
    return _BREAKS.sub(" ", unicodedata.normalize("NFC", text))


def is_letter_or_mark(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"


def character_class(characters: Iterable[str]) -> str:
    """Write the characters as ranges, to go between a regular expression's brackets."""
    points = set(map(ord, characters))
    firsts = sorted(point for point in points if point - 1 not in points)
    lasts = sorted(point for point in points if point + 1 not in points)
    ranges = zip(firsts, lasts, strict=True)
    return "".join(f"{re.escape(chr(first))}-{re.escape(chr(last))}" for first, last in ranges)


def _without_controls(text: str, kept: str) -> str:
    return "".join(character for character in text if character in kept or unicodedata.category(character)[0] != "C")


def _without_accents(text: str) -> str:
    decomposed = unicodedata.normalize("NFD", text)
    return "".join(character for character in decomposed if unicodedata.category(character) != "Mn")


@functools.cache
def _all_letters() -> frozenset[str]:
    characters = map(chr, range(min(sys.maxunicode, 0x33000)))
    return frozenset(filter(is_letter_or_mark, characters)) | frozenset(JOINERS)


def _segmented(cut: Callable[[str], list[str]]) -> Callable[[re.Match[str]], str]:
    """Return a replacement for `re.sub` that puts spaces around each word that `cut` finds in a match."""
    return lambda match: f" {' '.join(cut(match[0]))} "


def _cut_chinese(text: str) -> list[str]:
    import rjieba

    return rjieba.cut(text)


def _cut_thai(text: str) -> list[str]:
    os.environ.setdefault("PYTHAINLP_READ_ONLY", "1")  # Or it makes a folder in the user's home.
    from pythainlp.tokenize.newmm import segment

    return segment(text, safe_mode=len(text) > 500)  # Its search grows steeply on long ambiguous runs.
