"""Text to token ids and back, with a unigram or a BPE vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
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
        """The mask is last, unless pieces were added after it."""
        last = mask in (None, vocab_size - 1)
        return cls(bos=0, pad=1, eos=2, unk=3, mask=mask or vocab_size - 1, words=range(4, vocab_size - last))

    @classmethod
    def xlm(cls, vocab_size: int) -> "SpecialIds":
        """XLM opens a row with </s>, and never uses its <s>."""
        return cls(bos=1, pad=2, eos=1, unk=3, mask=5, words=range(14, vocab_size))


class Tokenizer(ABC):
    """Text never yields a control id, whatever it spells."""

    kind: VocabularyKind
    pair_separators = 1
    size: int
    ids: SpecialIds
    files: dict[str, bytes]  # All that `load_tokenizer` needs.

    @abstractmethod
    def encode_stream(self, lines: Sequence[str], threads: int = 1) -> np.ndarray:
        """The ids of all lines end to end, each closed by </s>."""

    @abstractmethod
    def piece(self, token: int) -> str:
        """As the vocabulary writes it, with its mark for where words begin or end."""

    @abstractmethod
    def spelling(self, token: int) -> str:
        """Without that mark."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """The words, with a space between each two."""

    def prose(self, tokens: Sequence[int]) -> str:
        """The words, spaced as people write them."""
        return self.decode(tokens)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text as a model's input: <s> … </s>."""
        stream = self.encode_stream(texts, threads=-1 if len(texts) > 256 else 1)
        ends = np.flatnonzero(stream == self.ids.eos) + 1
        return [[self.ids.bos, *row.tolist()] for row in np.split(stream, ends)[:-1]]

    def encode_part(self, text: str, opens_word: bool = True) -> list[int]:
        """A stretch of a line by itself, with no special tokens."""
        return self.encode_stream([text])[:-1].tolist()

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        return [row[1:-1] for row in self.encode(words)]

    def pair(self, first: Sequence[int], second: Sequence[int]) -> list[int]:
        """Two texts' ids, with no special tokens, as one input for a task."""
        return [self.ids.bos, *first, *[self.ids.eos] * self.pair_separators, *second, self.ids.eos]

    def encode_masked(self, text: str) -> list[int]:
        """Like `encode`, but <mask> in the text is the mask token."""
        first, *rest = (row[1:-1] for row in self.encode(text.split(MASK)))
        return [self.ids.bos, *first, *(token for part in rest for token in (self.ids.mask, *part)), self.ids.eos]


def load_tokenizer(files: Mapping[str, bytes]) -> Tokenizer:
    from xlm_models.tokenizers import bpe, unigram

    return unigram.UnigramTokenizer(files[unigram.FILE]) if unigram.FILE in files else bpe.BpeTokenizer.read(files)
