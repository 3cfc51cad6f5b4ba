"""Text to token ids and back, with a unigram or a BPE vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xlm_models.config import VocabularyKind

MASK = "<mask>"


@dataclass(frozen=True)
class SpecialIds:
    bos: int  # What opens a row.
    pad: int
    eos: int
    unk: int
    mask: int
    words: range  # The ids of ordinary pieces.

    @classmethod
    def xlm_r(cls, vocab_size: int, mask: int | None = None) -> "SpecialIds":
        """Return XLM-R's ids. The mask is last, unless pieces were added after it."""
        last_id = vocab_size - 1
        if mask is None:
            mask = last_id
        words_end = last_id if mask == last_id else vocab_size
        return cls(bos=0, pad=1, eos=2, unk=3, mask=mask, words=range(4, words_end))

    @classmethod
    def xlm(cls, vocab_size: int) -> "SpecialIds":
        """XLM opens a row with </s>, and never uses its <s>."""
        return cls(bos=1, pad=2, eos=1, unk=3, mask=5, words=range(14, vocab_size))


class Tokenizer(ABC):
    """A tokenizer turns text into ids and back. Text never yields a control id, whatever it spells."""

    kind: VocabularyKind
    pair_separators = 1
    size: int
    ids: SpecialIds
    files: dict[str, bytes]  # All that `load_tokenizer` needs.

    @abstractmethod
    def encode_stream(self, lines: Sequence[str], threads: int = 1) -> np.ndarray:
        """Return the ids of all lines end to end, each line closed by </s>."""

    @abstractmethod
    def piece(self, token: int) -> str:
        """Return a token as the vocabulary writes it, with its mark for where words begin or end."""

    @abstractmethod
    def spelling(self, token: int) -> str:
        """Return a token's letters, without the mark for where words begin or end."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Return the words that the tokens spell, with a space between each two."""

    def prose(self, tokens: Sequence[int]) -> str:
        """Return the words that the tokens spell, spaced as people write them."""
        return self.decode(tokens)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text as a model's input: <s> … </s>."""
        threads = -1 if len(texts) > 256 else 1  # -1 takes every core.
        stream = self.encode_stream(texts, threads=threads)
        ends = np.flatnonzero(stream == self.ids.eos) + 1
        return [[self.ids.bos, *row.tolist()] for row in np.split(stream, ends)[:-1]]

    def encode_part(self, text: str, opens_word: bool = True) -> list[int]:
        """Encode a stretch of a line by itself, with no special tokens."""
        return self.encode_stream([text])[:-1].tolist()

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """Encode each word by itself, with no special tokens."""
        return [row[1:-1] for row in self.encode(words)]

    def pair(self, first: Sequence[int], second: Sequence[int]) -> list[int]:
        """Join two texts' ids, which have no special tokens, into one input for a task."""
        separators = [self.ids.eos] * self.pair_separators
        return [self.ids.bos, *first, *separators, *second, self.ids.eos]

    def encode_masked(self, text: str) -> list[int]:
        """Return a text as a model's input, with the mask token wherever the text says <mask>."""
        first, *rest = (row[1:-1] for row in self.encode(text.split(MASK)))
        tokens = [self.ids.bos, *first]
        for part in rest:
            tokens += [self.ids.mask, *part]
        return [*tokens, self.ids.eos]
