"""A SentencePiece unigram vocabulary under XLM-R's ids: <s> 0, <pad> 1, </s> 2, <unk> 3, piece + 1, <mask> last."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from xlm_models.tokenizers import SpecialIds

MASK = "<mask>"
LEADING_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")

# SentencePiece's rules only approximate NFKC, and `tokenizers` approximates them in turn: the two disagree on
# decomposed text. A model whose normaliser has this name gets true NFKC first, here and in its export.
NFKC_FIRST = "nfkc_then_rules"


class UnigramTokenizer:
    """`model` is a serialised SentencePiece model. Text never yields a control id, whatever it spells."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self.proto = ModelProto.FromString(model)
        self.nfkc_first = self.proto.normalizer_spec.name == NFKC_FIRST
        self.size = len(self.proto.pieces) + 2
        self.ids = SpecialIds.xlm_r(self.size)
        self._processor = SentencePieceProcessor(model_proto=model)

    def encode_stream(self, lines: Sequence[str], threads: int = 1) -> np.ndarray:
        """The ids of all lines end to end, each closed by </s>."""
        if not lines:
            return np.empty(0, np.int32)
        texts = [unicodedata.normalize("NFKC", line) for line in lines] if self.nfkc_first else list(lines)
        own = np.concatenate(self._processor.encode_as_numpy(texts, add_eos=True, num_threads=threads))
        renumbered = np.arange(1, self.size, dtype=np.int32)
        renumbered[:3] = self.ids.unk, self.ids.bos, self.ids.eos
        return renumbered[own]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text as a model's input: <s> … </s>."""
        stream = self.encode_stream(texts, threads=-1 if len(texts) > 256 else 1)
        ends = np.flatnonzero(stream == self.ids.eos) + 1
        return [[self.ids.bos, *row.tolist()] for row in np.split(stream, ends)[:-1]]

    def encode_masked(self, text: str) -> list[int]:
        """Like `encode`, but <mask> in the text is the mask token."""
        first, *rest = (row[1:-1] for row in self.encode(text.split(MASK)))
        return [self.ids.bos, *first, *(token for part in rest for token in (self.ids.mask, *part)), self.ids.eos]

    def piece(self, token: int) -> str:
        if token == self.ids.mask:
            return MASK
        return LEADING_SPECIALS[token] if token < len(LEADING_SPECIALS) else self.proto.pieces[token - 1].piece

    def decode(self, tokens: Sequence[int]) -> str:
        hidden = (self.ids.bos, self.ids.pad, self.ids.eos)
        return "".join(self.piece(token) for token in tokens if token not in hidden).replace("▁", " ").strip(" ")
