"""A unigram tokenizer as a `tokenizer.json`, in both directions."""

import base64
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto

from xlm_models.huggingface.files import Unsupported
from xlm_models.tokenizers import MASK, SpecialIds
from xlm_models.tokenizers.unigram import LEADING_SPECIALS, NFKC_FIRST, UnigramTokenizer

BOS, PAD, EOS, UNK = LEADING_SPECIALS

SETTINGS = {
    # Not XLMRobertaTokenizer: that class rebuilds the normaliser when it loads, and would drop NFKC.
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": BOS,
    "cls_token": BOS,
    "eos_token": EOS,
    "sep_token": EOS,
    "pad_token": PAD,
    "unk_token": UNK,
    "mask_token": MASK,
}


def to_hf_tokenizer(tokenizer: UnigramTokenizer) -> dict[str, Any]:
    ids = tokenizer.ids
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(ids),
        "normalizer": _normalizer(tokenizer),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": _template(BOS, "A", EOS),
            "pair": _template(BOS, "A", EOS, EOS, "B", EOS),
            "special_tokens": {
                BOS: {"id": BOS, "ids": [ids.bos], "tokens": [BOS]},
                EOS: {"id": EOS, "ids": [ids.eos], "tokens": [EOS]},
            },
        },
        "decoder": metaspace,
        "model": {"type": "Unigram", "unk_id": ids.unk, "vocab": _scored_pieces(tokenizer), "byte_fallback": False},
    }


def _added_tokens(ids: SpecialIds) -> list[dict[str, Any]]:
    specials = dict(enumerate(LEADING_SPECIALS)) | {ids.mask: MASK}
    flags = {"single_word": False, "rstrip": False, "normalized": False, "special": True}
    return [{"id": token, "content": text, "lstrip": text == MASK, **flags} for token, text in specials.items()]


def _normalizer(tokenizer: UnigramTokenizer) -> dict[str, Any]:
    rules = base64.b64encode(tokenizer.proto.normalizer_spec.precompiled_charsmap).decode()
    precompiled = {"type": "Precompiled", "precompiled_charsmap": rules}
    if tokenizer.nfkc_first:
        return {"type": "Sequence", "normalizers": [{"type": "NFKC"}, precompiled]}
    return precompiled


def _template(*parts: str) -> list[dict[str, Any]]:
    """Describe a row, in which "A" and "B" stand for the texts."""
    template = []
    for part in parts:
        kind = "SpecialToken" if part in (BOS, EOS) else "Sequence"
        template.append({kind: {"id": part, "type_id": 0}})
    return template


def _scored_pieces(tokenizer: UnigramTokenizer) -> list[list[Any]]:
    """List each piece with its score, in the order of the ids."""
    vocab = [[text, 0.0] for text in LEADING_SPECIALS]
    vocab += [[piece.piece, piece.score] for piece in tokenizer.ordinary_pieces]
    if tokenizer.ids.mask == tokenizer.size - 1:  # In an extended vocabulary it is among the pieces already.
        vocab.append([MASK, 0.0])
    return vocab


def from_hf_tokenizer(hf_tokenizer: dict[str, Any]) -> UnigramTokenizer:
    if not _is_like_xlm_r(hf_tokenizer["model"]):
        raise Unsupported("This model's tokenizer is not a unigram vocabulary with XLM-R's special tokens.")
    vocab = hf_tokenizer["model"]["vocab"]
    added = [token["content"] for token in hf_tokenizer["added_tokens"] if token["id"] >= len(vocab)]
    if added:
        raise Unsupported(f"This model's tokenizer has added tokens, such as {added[0]}, which are not supported.")
    proto = ModelProto()
    _add_pieces(proto, vocab)
    if hf_tokenizer["normalizer"]:
        _set_normalizer(proto, hf_tokenizer["normalizer"])
    return UnigramTokenizer(proto.SerializeToString())


def _is_like_xlm_r(model: dict[str, Any]) -> bool:
    vocab = model["vocab"]
    if not isinstance(vocab, list) or model.get("byte_fallback"):
        return False
    leading = tuple(piece for piece, _ in vocab[: len(LEADING_SPECIALS)])
    return leading == LEADING_SPECIALS and MASK in dict(vocab)


def _add_pieces(proto: ModelProto, vocab: list[list[Any]]) -> None:
    """Fill in the pieces in SentencePiece's order, which has no <pad>, and no <mask> if that is last."""
    proto.pieces.add(piece=UNK, type=ModelProto.SentencePiece.UNKNOWN)
    for control in (BOS, EOS):
        proto.pieces.add(piece=control, type=ModelProto.SentencePiece.CONTROL)
    entries = vocab[len(LEADING_SPECIALS) :]
    last_piece, _ = entries[-1]
    if last_piece == MASK:
        entries.pop()
    for piece, score in entries:
        if piece == MASK:
            proto.pieces.add(piece=piece, type=ModelProto.SentencePiece.CONTROL)
        else:
            proto.pieces.add(piece=piece, score=score)


def _set_normalizer(proto: ModelProto, normalizer: dict[str, Any]) -> None:
    for part in normalizer.get("normalizers", [normalizer]):
        is_built_into_sentencepiece = part["type"] == "Strip" or part.get("pattern") == {"Regex": " {2,}"}
        if part["type"] == "Precompiled":
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(part["precompiled_charsmap"])
        elif part["type"] == "NFKC":
            proto.normalizer_spec.name = NFKC_FIRST
        elif not is_built_into_sentencepiece:
            raise Unsupported(f"This model's tokenizer has a {part['type']} normaliser, which is not supported.")
