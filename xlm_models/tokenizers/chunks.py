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
_BEFORE_LOWER, _BEFORE_DIGIT, _GLUE, _FIRST, _LAST, _WHOLE = "\x01\x02\x03\x04\x05\x06"
_CONTEXT = str.maketrans({_BEFORE_LOWER: " a", _BEFORE_DIGIT: " 0", _GLUE: " ", _FIRST: "", _LAST: ""})
_APOSTROPHES, _STOPS, _ALWAYS_APART = "'`´‘’‚", ".。．", ",;:!?"
_PLAIN_WORD = "QXQ"  # Stands between chunks. Any chunk that holds it goes alone.


class Chunks:
    def __init__(self, words: Words) -> None:
        self.words = words
        self._plain = frozenset(filter(self._stays, words.letters)).issuperset
        marked = [(stop, f"(?= +[{character_class(words.lower)}])", _BEFORE_LOWER) for stop in _STOPS]
        marked += [(stop, "(?= +[0-9０-９])", _BEFORE_DIGIT) for stop in _STOPS]
        # One pattern for each character, because a search for a literal is many times quicker than one for a class.
        self._marks = [(re.compile(re.escape(stop) + after), stop + mark) for stop, after, mark in marked]
        self._marks += [(re.compile(f"{one} +(?=[{_APOSTROPHES}])"), one + _GLUE) for one in _APOSTROPHES]

    def cut(self, lines: Sequence[str]) -> list[str]:
        """The chunks of all lines, each line closed by LINE_END."""
        text = "".join([f"{self._with_ends_marked(line)} {LINE_END} " for line in lines])
        for pattern, replacement in self._marks:
            text = pattern.sub(replacement, text)
        return list(filter(None, text.split(" ")))

    def words_of(self, chunks: Collection[str]) -> dict[str, str]:
        """With a space between each two. Lists of them would keep the garbage collector busy."""
        found, together = {}, []
        for chunk in chunks:
            last = chunk[-1]
            if "MULTI" in chunk or _PLAIN_WORD in chunk.upper():
                found[chunk] = self._alone(chunk)
            elif self._plain(chunk):
                found[chunk] = chunk
            elif last in _ALWAYS_APART and self._plain(chunk[:-1]):
                found[chunk] = f"{chunk[:-1]} {last}"
            elif chunk[0] in (_FIRST, _WHOLE) or last in (_LAST, LINE_END):
                found[chunk] = self._alone(chunk)
            else:
                together.append(chunk)
        between = self.words(_PLAIN_WORD)[0]
        for start in range(0, len(together), 1000):
            some = together[start : start + 1000]
            text = " ".join(self.words(f" {_PLAIN_WORD} ".join(["", *some, ""]).translate(_CONTEXT)))
            parts = text.split(between)[1:-1]
            words = map(_without_context, some, parts) if len(parts) == len(some) else map(self._alone, some)
            found.update(zip(some, words, strict=True))
        return found

    def _alone(self, chunk: str) -> str:
        if chunk[0] == _WHOLE:
            return " ".join(self.words(bytes.fromhex(chunk[1:]).decode()))
        before, after = chunk[0] != _FIRST, chunk[-1] != _LAST
        words = self.words(f"{'X ' * before}{chunk.translate(_CONTEXT)}{' X' * after}")
        return _without_context(chunk, " ".join(words[before : len(words) - after]))

    def _with_ends_marked(self, line: str) -> str:
        line = unicodedata.normalize("NFC", line)
        if not line.isprintable():
            line = prepared(line)
            visible = re.sub(f"[{JOINERS}]", "", line) if self.words.all_scripts else line
            if not visible.isprintable():  # Invisible characters hide what the marks look for.
                return _WHOLE + line.encode().hex()
        line = line.strip()
        if line and line[0] in _APOSTROPHES + ",，、":
            line = _FIRST + line
        return line + _LAST if line and line[-1] in _APOSTROPHES else line

    def _stays(self, letter: str) -> bool:
        """Whether no rule touches a word for holding it. Full-width digits are replaced, and Thai is segmented."""
        return not (self.words.lowercase or self.words.mishandles(letter)) and not "０" <= letter <= "９"


def _without_context(chunk: str, words: str) -> str:
    return words.rstrip()[:-1] if chunk[-1] in (_BEFORE_LOWER, _BEFORE_DIGIT) else words
