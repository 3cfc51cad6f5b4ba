"""Text to token ids and back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SpecialIds:
    bos: int
    pad: int
    eos: int
    unk: int
    mask: int
    words: range  # The ids of ordinary pieces.

    @classmethod
    def xlm_r(cls, vocab_size: int) -> "SpecialIds":
        return cls(bos=0, pad=1, eos=2, unk=3, mask=vocab_size - 1, words=range(4, vocab_size - 1))
