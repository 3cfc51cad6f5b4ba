"""Apply `Words` once to each distinct chunk of a text, instead of to every line.

A chunk is what stands between two spaces. Moses looks past a chunk's ends in only a few cases, and there the chunk
carries a mark for what it would have seen, or is glued to its neighbour. Marks are control characters, which the rules
would drop anyway. The result is exactly the words of the whole line.
"""

import re
import unicodedata
from collections.abc import Collection, Sequence

from xlm_models.tokenizers.words import JOINERS, Words, character_class, prepared

LINE_END = "\n"  # A chunk of its own, with no words.

# The marks.
_BEFORE_LOWER = "\x01"  # It follows a full stop if the next chunk starts with a lower-case letter.
_BEFORE_DIGIT = "\x02"  # It follows a full stop if the next chunk starts with a digit.
_GLUE = "\x03"  # It replaces the space between two apostrophes.
_FIRST = "\x04"  # It opens a line that starts with an apostrophe or a comma.
_LAST = "\x05"  # It closes a line that ends with an apostrophe.
_WHOLE = "\x06"  # It opens a whole line, written in hex, that cannot be cut into chunks.
# This turns each mark into text that Moses treats as it would have treated the real context.
_CONTEXT = str.maketrans({_BEFORE_LOWER: " a", _BEFORE_DIGIT: " 0", _GLUE: " ", _FIRST: "", _LAST: ""})

_APOSTROPHES = "'`´‘’‚"
_COMMAS = ",，、"
_STOPS = ".。．"
_ALWAYS_APART = ",;:!?"
_PLAIN_WORD = "QXQ"  # It stands between chunks that go through Moses together. Any chunk that holds it goes alone.
_CHUNKS_AT_ONCE = 1000


class Chunks:
    def __init__(self, words: Words) -> None:
        self.words = words
        self._is_plain = frozenset(filter(self._is_left_alone, words.letters)).issuperset
        self._marks = _marking_rules(words.lower)

    def cut(self, lines: Sequence[str]) -> list[str]:
        """Return the chunks of all lines, each line closed by LINE_END."""
        text = "".join([f"{self._with_ends_marked(line)} {LINE_END} " for line in lines])
        for pattern, replacement in self._marks:
            text = pattern.sub(replacement, text)
        return list(filter(None, text.split(" ")))

    def words_of(self, chunks: Collection[str]) -> dict[str, str]:
        """Return each chunk's words as one string with spaces. Lists would keep the garbage collector busy."""
        found = {}
        together = []
        for chunk in chunks:
            last = chunk[-1]
            if "MULTI" in chunk or _PLAIN_WORD in chunk.upper():  # Moses writes a run of dots as DOTMULTI.
                found[chunk] = self._words_alone(chunk)
            elif self._is_plain(chunk):
                found[chunk] = chunk
            elif last in _ALWAYS_APART and self._is_plain(chunk[:-1]):
                found[chunk] = f"{chunk[:-1]} {last}"
            elif chunk[0] in (_FIRST, _WHOLE) or last in (_LAST, LINE_END):
                found[chunk] = self._words_alone(chunk)
            else:
                together.append(chunk)
        for start in range(0, len(together), _CHUNKS_AT_ONCE):
            group = together[start : start + _CHUNKS_AT_ONCE]
            found.update(zip(group, self._words_together(group), strict=True))
        return found

    def _words_together(self, chunks: list[str]) -> list[str]:
        """Return each chunk's words from a single call of Moses, with a plain word between each two chunks."""
        line = f" {_PLAIN_WORD} ".join(["", *chunks, ""]).translate(_CONTEXT)
        separator = self.words(_PLAIN_WORD)[0]  # It may have been lower-cased.
        parts = " ".join(self.words(line)).split(separator)[1:-1]
        if len(parts) != len(chunks):  # The rules have turned some chunk into the separator.
            return list(map(self._words_alone, chunks))
        return list(map(_without_context, chunks, parts))

    def _words_alone(self, chunk: str) -> str:
        """Return one chunk's words. A stand-in word takes the place of each neighbour that the chunk had."""
        if chunk[0] == _WHOLE:
            line = bytes.fromhex(chunk[1:]).decode()
            return " ".join(self.words(line))
        before = [] if chunk[0] == _FIRST else ["X"]
        after = [] if chunk[-1] == _LAST else ["X"]
        words = self.words(" ".join([*before, chunk.translate(_CONTEXT), *after]))
        without_stand_ins = words[len(before) : len(words) - len(after)]
        return _without_context(chunk, " ".join(without_stand_ins))

    def _with_ends_marked(self, line: str) -> str:
        line = unicodedata.normalize("NFC", line)
        if not line.isprintable():
            line = prepared(line)
            visible = re.sub(f"[{JOINERS}]", "", line) if self.words.all_scripts else line
            if not visible.isprintable():  # Invisible characters hide what the marks look for.
                return _WHOLE + line.encode().hex()
        line = line.strip()
        if not line:
            return line
        if line[0] in _APOSTROPHES + _COMMAS:
            line = _FIRST + line
        if line[-1] in _APOSTROPHES:
            line += _LAST
        return line

    def _is_left_alone(self, letter: str) -> bool:
        """Tell whether no rule touches a word for this letter. Full-width digits are replaced, and Thai is cut."""
        is_full_width_digit = "０" <= letter <= "９"
        return not (self.words.lowercase or self.words.mishandles(letter) or is_full_width_digit)


def _marking_rules(lower_case: Collection[str]) -> list[tuple[re.Pattern[str], str]]:
    """Return the patterns that find where Moses looks past a chunk's end, each with its marked replacement.

    There is one for each character, because a search for a literal is many times quicker than one for a class.
    """
    next_characters = {_BEFORE_LOWER: character_class(lower_case), _BEFORE_DIGIT: "0-9０-９"}
    rules = []
    for mark, characters in next_characters.items():
        for stop in _STOPS:
            rules.append((re.compile(f"{re.escape(stop)}(?= +[{characters}])"), stop + mark))
    for apostrophe in _APOSTROPHES:
        rules.append((re.compile(f"{apostrophe} +(?=[{_APOSTROPHES}])"), apostrophe + _GLUE))
    return rules


def _without_context(chunk: str, words: str) -> str:
    """Drop the letter or digit that stood in for the next chunk, if this chunk's mark asked for one."""
    return words.rstrip()[:-1] if chunk[-1] in (_BEFORE_LOWER, _BEFORE_DIGIT) else words
