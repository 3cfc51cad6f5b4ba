"""A task's texts as the model's rows. Fine-tuning and prediction both read texts this way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xlm_models.config import TaskKind
from xlm_models.errors import UserError
from xlm_models.long_texts import encode_starts
from xlm_models.tokenizers import Tokenizer


@dataclass(frozen=True, slots=True)
class Window:
    """A window is one row of tokens, with the positions at which the model answers: the first, or one for each word."""

    tokens: list[int]
    answers: list[int]
    after_mark: list[int]  # Which of the answers, by index, stand behind their word's bare word mark.


def as_examples(texts: Any, kind: TaskKind) -> list[Sequence[str]]:
    """Return what a user gave to predict on, be it a list, an array or a table, as the texts of each example."""
    is_table = hasattr(texts, "to_numpy")
    items = texts.to_numpy() if is_table else texts
    examples: list[Sequence[str]] = []
    for number, item in enumerate(items, 1):
        parts = _checked_parts(item, number, kind)
        is_sentence = isinstance(item, str) or (is_table and len(parts) == 1)
        if kind == "tagging" and is_sentence:
            parts = parts[0].split()
        examples.append(parts)
    return examples


def _checked_parts(item: Any, number: int, kind: TaskKind) -> list[str]:
    """Return the strings of one example, or raise if they do not suit this kind of task."""
    is_single = isinstance(item, str) or not isinstance(item, Iterable)
    parts = [item] if is_single else list(item)
    is_text = all(isinstance(part, str) for part in parts) and not isinstance(item, Mapping)
    has_right_count = kind == "tagging" or len(parts) in (1, 2)
    if not (is_text and has_right_count):
        wanted = "a list of words" if kind == "tagging" else "a pair of strings"
        raise UserError(f"Text {number} is neither a string nor {wanted}.")
    return parts


def task_windows(
    examples: Sequence[Sequence[str]], kind: TaskKind, tokenizer: Tokenizer, seq_len: int
) -> Iterator[list[Window]]:
    """Yield the rows of each example, which is one text, a pair, or the words of a sentence to tag."""

    def encode_texts(texts: Sequence[str]) -> list[list[int]]:
        return [row[1:-1] for row in tokenizer.encode(texts)]

    room = seq_len - 2  # Without <s> and </s>.
    encode = tokenizer.encode_words if kind == "tagging" else encode_texts
    encoded = encode_starts((text for example in examples for text in example), encode, seq_len)
    for example in examples:
        parts = [next(encoded) for _ in example]
        if kind == "tagging":
            yield _word_windows(parts, room, tokenizer)
        else:
            yield [Window(_joined(parts, room, tokenizer), answers=[0], after_mark=[])]


def _joined(texts: Sequence[list[int]], room: int, tokenizer: Tokenizer) -> list[int]:
    """Return a text or a pair as one row. Of a pair, the longer text loses its end first."""
    if len(texts) == 1:
        return [tokenizer.ids.bos, *texts[0][:room], tokenizer.ids.eos]
    first, second = texts
    room -= tokenizer.pair_separators
    shorter = min(len(first), len(second), room // 2)
    if len(first) <= len(second):
        return tokenizer.pair(first[:shorter], second[: room - shorter])
    return tokenizer.pair(first[: room - shorter], second[:shorter])


def _word_windows(words: Sequence[list[int]], room: int, tokenizer: Tokenizer) -> list[Window]:
    """Put every word into one window, and answer it on its first piece that spells something.

    A bare word mark opens most Chinese words, but in English mostly punctuation, so its tag does not transfer.
    """
    ids = tokenizer.ids
    windows: list[Window] = []
    for word in words:
        pieces = word[:room] or [ids.unk]
        has_room = bool(windows) and len(windows[-1].tokens) - 1 + len(pieces) <= room  # <s> takes none of it.
        if not has_room:
            windows.append(Window([ids.bos], answers=[], after_mark=[]))
        window = windows[-1]
        position = len(window.tokens)
        opens_with_bare_mark = len(pieces) > 1 and not tokenizer.spelling(pieces[0])
        if opens_with_bare_mark:
            window.after_mark.append(len(window.answers))
            position += 1
        window.answers.append(position)
        window.tokens.extend(pieces)
    for window in windows:
        window.tokens.append(ids.eos)
    return windows
