"""A SentencePiece unigram vocabulary under XLM-R's ids: <s> 0, <pad> 1, </s> 2, <unk> 3, piece + 1, <mask> last."""

import functools
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from xlm_models.tokenizers import MASK, SpecialIds, Tokenizer

FILE = "sentencepiece.model"
LEADING_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")

# SentencePiece's rules only approximate NFKC, and `tokenizers` approximates them in turn: the two disagree on
# decomposed text. A model whose normaliser has this name gets true NFKC first, here and in its export.
NFKC_FIRST = "nfkc_then_rules"


def check_model(model: bytes) -> None:
    """Raises ValueError unless it is laid out as XLM-R's is."""
    proto, kind = ModelProto.FromString(model), ModelProto.SentencePiece
    kinds = [piece.type for piece in proto.pieces if piece.piece != MASK]
    unigram = proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM
    if not unigram or kinds[:3] != [kind.UNKNOWN, kind.CONTROL, kind.CONTROL] or set(kinds[3:]) != {kind.NORMAL}:
        raise ValueError("not a plain unigram model")


class UnigramTokenizer(Tokenizer):
    """`model` is a serialised SentencePiece model."""

    kind = "unigram"
    pair_separators = 2

    def __init__(self, model: bytes) -> None:
        self.files = {FILE: model}
        self.proto = ModelProto.FromString(model)
        self.nfkc_first = self.proto.normalizer_spec.name == NFKC_FIRST
        self._processor = SentencePieceProcessor(model_proto=model)
        mask = self._processor.piece_to_id(MASK)
        inner_mask = mask if self._processor.is_control(mask) else 0
        self.size = len(self.proto.pieces) + (1 if inner_mask else 2)
        self.ids = SpecialIds.xlm_r(self.size, inner_mask + 1 if inner_mask else None)
        self._renumbered = np.arange(1, self.size, dtype=np.int32)
        self._renumbered[:3] = self.ids.unk, self.ids.bos, self.ids.eos

    def encode_stream(self, lines: Sequence[str], threads: int = 1) -> np.ndarray:
        if not lines:
            return np.empty(0, np.int32)
        texts = [unicodedata.normalize("NFKC", line) for line in lines] if self.nfkc_first else lines
        array = pa.array(texts, pa.large_string())
        # No piece crosses a space, so each distinct word is encoded once. That takes half the time.
        by_line = pc.split_pattern(array, " ", max_splits=None if self._by_words else 0)
        words = by_line.values.dictionary_encode()
        pieces = self._processor.encode(words.dictionary.to_pylist(), num_threads=threads)
        by_word = pa.array(pieces, pa.large_list(pa.int32())).take(words.indices)
        line_ends = by_word.offsets.to_numpy()[by_line.offsets.to_numpy()[1:]]
        return np.insert(self._renumbered[by_word.values.to_numpy()], line_ends, self.ids.eos)

    @functools.cached_property
    def _by_words(self) -> bool:
        """A user's own model may have been trained to join words."""
        spec = self.proto.normalizer_spec
        usual = spec.add_dummy_prefix and spec.remove_extra_whitespaces and spec.escape_whitespaces
        return usual and not any("▁" in piece.piece[1:] for piece in self.proto.pieces)

    def encode_part(self, text: str, opens_word: bool = True) -> list[int]:
        processor = self._processor if opens_word else self._inside_words
        text = unicodedata.normalize("NFKC", text) if self.nfkc_first else text
        return self._renumbered[processor.encode(text)].tolist()

    def leaves_alone(self, text: str) -> bool:
        return self._inside_words.normalize(text) == text

    @functools.cached_property
    def _inside_words(self) -> SentencePieceProcessor:
        proto = ModelProto.FromString(self.files[FILE])
        proto.normalizer_spec.add_dummy_prefix = False
        return SentencePieceProcessor(model_proto=proto.SerializeToString())

    def piece(self, token: int) -> str:
        if token == self.ids.mask:
            return MASK
        return LEADING_SPECIALS[token] if token < len(LEADING_SPECIALS) else self.proto.pieces[token - 1].piece

    def spelling(self, token: int) -> str:
        return self.piece(token).replace("▁", "")

    def decode(self, tokens: Sequence[int]) -> str:
        hidden = (self.ids.bos, self.ids.pad, self.ids.eos)
        return "".join(self.piece(token) for token in tokens if token not in hidden).replace("▁", " ").strip(" ")
