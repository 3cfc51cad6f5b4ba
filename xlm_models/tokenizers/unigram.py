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
SENTENCEPIECE_SPECIALS = 3  # SentencePiece's own model starts with <unk>, <s> and </s>.

# SentencePiece's rules only approximate NFKC, and `tokenizers` approximates them in turn: the two disagree on
# decomposed text. A model whose normaliser has this name gets true NFKC first, here and in its export.
NFKC_FIRST = "nfkc_then_rules"


def check_model(model: bytes) -> None:
    """Raise ValueError unless a serialised SentencePiece model is laid out as XLM-R's is."""
    proto = ModelProto.FromString(model)
    kind = ModelProto.SentencePiece
    kinds = [piece.type for piece in proto.pieces if piece.piece != MASK]
    is_unigram = proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM
    starts_with_specials = kinds[:SENTENCEPIECE_SPECIALS] == [kind.UNKNOWN, kind.CONTROL, kind.CONTROL]
    rest_is_ordinary = set(kinds[SENTENCEPIECE_SPECIALS:]) == {kind.NORMAL}
    if not (is_unigram and starts_with_specials and rest_is_ordinary):
        raise ValueError("not a plain unigram model")


class UnigramTokenizer(Tokenizer):
    """This tokenizer is made from `model`, a serialised SentencePiece model."""

    kind = "unigram"
    pair_separators = 2

    def __init__(self, model: bytes) -> None:
        self.files = {FILE: model}
        self.proto = ModelProto.FromString(model)
        self.nfkc_first = self.proto.normalizer_spec.name == NFKC_FIRST
        self._processor = SentencePieceProcessor(model_proto=model)
        # An extended vocabulary has <mask> among its pieces. Any other gets it after them.
        mask_piece = self._processor.piece_to_id(MASK)
        if mask_piece and self._processor.is_control(mask_piece):
            self.size = len(self.proto.pieces) + 1  # With <pad>.
            self.ids = SpecialIds.xlm_r(self.size, mask=mask_piece + 1)
        else:
            self.size = len(self.proto.pieces) + 2  # With <pad> and <mask>.
            self.ids = SpecialIds.xlm_r(self.size)
        self._renumbered = np.arange(1, self.size, dtype=np.int32)  # From SentencePiece's ids to ours.
        self._renumbered[:SENTENCEPIECE_SPECIALS] = [self.ids.unk, self.ids.bos, self.ids.eos]

    @property
    def ordinary_pieces(self) -> list[ModelProto.SentencePiece]:
        """List the model's pieces after its leading special ones. In an extended vocabulary <mask> is among them."""
        return list(self.proto.pieces[SENTENCEPIECE_SPECIALS:])

    def encode_stream(self, lines: Sequence[str], threads: int = 1) -> np.ndarray:
        if not lines:
            return np.empty(0, np.int32)
        texts = [unicodedata.normalize("NFKC", line) for line in lines] if self.nfkc_first else lines
        # If no piece crosses a space, each distinct word is encoded once. That takes half the time.
        max_splits = None if self._pieces_stay_within_words else 0
        words_by_line = pc.split_pattern(pa.array(texts, pa.large_string()), " ", max_splits=max_splits)
        words = words_by_line.values.dictionary_encode()
        pieces_of_distinct_words = self._processor.encode(words.dictionary.to_pylist(), num_threads=threads)
        pieces_by_word = pa.array(pieces_of_distinct_words, pa.large_list(pa.int32())).take(words.indices)
        line_ends_in_words = words_by_line.offsets.to_numpy()[1:]
        line_ends_in_tokens = pieces_by_word.offsets.to_numpy()[line_ends_in_words]
        tokens = self._renumbered[pieces_by_word.values.to_numpy()]
        return np.insert(tokens, line_ends_in_tokens, self.ids.eos)

    @functools.cached_property
    def _pieces_stay_within_words(self) -> bool:
        """Tell whether words can be encoded one by one. A user's own model may have been trained to join them."""
        spec = self.proto.normalizer_spec
        treats_spaces_as_usual = spec.add_dummy_prefix and spec.remove_extra_whitespaces and spec.escape_whitespaces
        return treats_spaces_as_usual and not any("▁" in piece.piece[1:] for piece in self.proto.pieces)

    def encode_part(self, text: str, opens_word: bool = True) -> list[int]:
        processor = self._processor if opens_word else self._inside_words
        text = unicodedata.normalize("NFKC", text) if self.nfkc_first else text
        return self._renumbered[processor.encode(text)].tolist()

    def leaves_alone(self, text: str) -> bool:
        """Tell whether the normaliser keeps this text as it is."""
        return self._inside_words.normalize(text) == text

    @functools.cached_property
    def _inside_words(self) -> SentencePieceProcessor:
        """Return a processor that puts no word mark in front of a text."""
        proto = ModelProto.FromString(self.files[FILE])
        proto.normalizer_spec.add_dummy_prefix = False
        return SentencePieceProcessor(model_proto=proto.SerializeToString())

    def piece(self, token: int) -> str:
        if token == self.ids.mask:
            return MASK
        if token < len(LEADING_SPECIALS):
            return LEADING_SPECIALS[token]
        return self.proto.pieces[token - 1].piece

    def spelling(self, token: int) -> str:
        return self.piece(token).replace("▁", "")

    def decode(self, tokens: Sequence[int]) -> str:
        hidden = (self.ids.bos, self.ids.pad, self.ids.eos)
        return "".join(self.piece(token) for token in tokens if token not in hidden).replace("▁", " ").strip(" ")
