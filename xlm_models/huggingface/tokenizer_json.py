"""A unigram tokenizer as a `tokenizer.json`, in both directions."""

import base64
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto

from xlm_models.huggingface.files import Unsupported
from xlm_models.tokenizers import MASK
from xlm_models.tokenizers.unigram import LEADING_SPECIALS, NFKC_FIRST, UnigramTokenizer

BOS, PAD, EOS, UNK = LEADING_SPECIALS


SETTINGS = {
    # Not XLMRobertaTokenizer: that class rebuilds the normaliser when it loads, and would drop NFKC.
    "tokenizer_class": "PreTrainedTokenizerFast",
    **dict.fromkeys(["bos_token", "cls_token"], BOS),
    **dict.fromkeys(["eos_token", "sep_token"], EOS),
    "pad_token": PAD,
    "unk_token": UNK,
    "mask_token": MASK,
}


def to_hf_tokenizer(tokenizer: UnigramTokenizer) -> dict[str, Any]:
    ids = tokenizer.ids
    specials = dict(enumerate(LEADING_SPECIALS)) | {ids.mask: MASK}
    pieces = [[piece.piece, piece.score] for piece in tokenizer.proto.pieces[3:]]
    rules = base64.b64encode(tokenizer.proto.normalizer_spec.precompiled_charsmap).decode()
    normalizer: dict[str, Any] = {"type": "Precompiled", "precompiled_charsmap": rules}
    if tokenizer.nfkc_first:
        normalizer = {"type": "Sequence", "normalizers": [{"type": "NFKC"}, normalizer]}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}

    def template(*parts: str) -> list[dict[str, Any]]:
        return [{"SpecialToken" if part in (BOS, EOS) else "Sequence": {"id": part, "type_id": 0}} for part in parts]

    flags = {"single_word": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": text, "lstrip": text == MASK, **flags} for i, text in specials.items()],
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template(BOS, "A", EOS),
            "pair": template(BOS, "A", EOS, EOS, "B", EOS),
            "special_tokens": {
                specials[i]: {"id": specials[i], "ids": [i], "tokens": [specials[i]]} for i in (ids.bos, ids.eos)
            },
        },
        "decoder": metaspace,
        "model": {
            "type": "Unigram",
            "unk_id": ids.unk,
            "vocab": [
                *([text, 0.0] for text in LEADING_SPECIALS),
                *pieces,
                *[[MASK, 0.0]] * (ids.mask == tokenizer.size - 1),
            ],
            "byte_fallback": False,
        },
    }


def from_hf_tokenizer(theirs: dict[str, Any]) -> UnigramTokenizer:
    vocab = theirs["model"]["vocab"]
    unigram = isinstance(vocab, list) and not theirs["model"].get("byte_fallback")
    if not unigram or tuple(piece for piece, _ in vocab[:4]) != LEADING_SPECIALS or MASK not in dict(vocab):
        raise Unsupported("This model's tokenizer is not a unigram vocabulary with XLM-R's special tokens.")
    if added := [token["content"] for token in theirs["added_tokens"] if token["id"] >= len(vocab)]:
        raise Unsupported(f"This model's tokenizer has added tokens, such as {added[0]}, which are not supported.")

    proto = ModelProto()
    proto.pieces.add(piece=UNK, type=ModelProto.SentencePiece.UNKNOWN)
    for control in (BOS, EOS):
        proto.pieces.add(piece=control, type=ModelProto.SentencePiece.CONTROL)
    for piece, score in vocab[4 : -1 if vocab[-1][0] == MASK else None]:
        proto.pieces.add(
            piece=piece, **{"type": ModelProto.SentencePiece.CONTROL} if piece == MASK else {"score": score}
        )
    normalizer = theirs["normalizer"] or {"normalizers": []}
    for part in normalizer.get("normalizers", [normalizer]):
        if part["type"] == "Precompiled":
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(part["precompiled_charsmap"])
        elif part["type"] == "NFKC":
            proto.normalizer_spec.name = NFKC_FIRST
        elif part["type"] != "Strip" and part.get("pattern") != {"Regex": " {2,}"}:  # SentencePiece does these itself.
            raise Unsupported(f"This model's tokenizer has a {part['type']} normaliser, which is not supported.")
    return UnigramTokenizer(proto.SerializeToString())
