"""Fit a trained model's vocabulary to other text: trim it, extend it, and tell where each new id comes from."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from xlm_models.errors import UserError
from xlm_models.tokenizers import MASK, Tokenizer
from xlm_models.tokenizers.bpe import SPECIALS, BpeTokenizer, piece_of
from xlm_models.tokenizers.learn_unigram import learn_unigram
from xlm_models.tokenizers.unigram import UnigramTokenizer

_NEW_TEXT_SHARE = 0.1  # New pieces are scored as if their text had been this much of the old model's.


def trimmed(old: Tokenizer, counts: Sequence[np.ndarray], size: int | None = None) -> Tokenizer:
    """The pieces that occur in `counts`, which has each language's, and their letters and ASCII's.

    Text that uses no other pieces is cut as before. With `size`, only about that many stay: those that matter most to
    any one language.
    """
    weight = np.max([own / own.sum() for own in counts], axis=0)
    used = [
        token
        for token in np.argsort(-weight, kind="stable")[: np.count_nonzero(weight)].tolist()
        if token in old.ids.words
    ]
    letters = set("".join(map(old.spelling, used))) | set(map(chr, range(33, 127))) | {""}
    kept = {
        token
        for token in old.ids.words
        if old.spelling(token) in letters and (len(old.piece(token)) == 1 or old.kind == "bpe")
    }
    room = (size or old.size) - len(kept) - (old.size - len(old.ids.words))
    if room < 0:
        raise UserError(f"vocab.size is too small for this text's letters. Set it to {(size or 0) - room:,} or more.")
    kept.update([token for token in used if token not in kept][:room])
    if isinstance(old, UnigramTokenizer):
        return _with_pieces(old, [old.proto.pieces[token - 1] for token in sorted(kept - {old.ids.mask})])
    assert isinstance(old, BpeTokenizer)
    pieces, codes = set(map(old.piece, kept)), []
    for left, right, count in reversed(old.codes):  # A merge needs its parts.
        if piece_of(left + right) in pieces:
            pieces |= {piece_of(left), piece_of(right)}
            codes.append((left, right, count))
    entries = [(piece, 0) for piece in old.pieces[len(SPECIALS) :] if piece in pieces]
    return BpeTokenizer(codes[::-1], entries, {"all_scripts": old.words.all_scripts, "lowercase": old.words.lowercase})


def extended(old: Tokenizer, lines: Sequence[str], characters: Mapping[str, Counter[str]], more: int) -> Tokenizer:
    """Up to `more` pieces after the old ids, which all stay: missing letters, then those that save the most tokens."""
    if not isinstance(old, UnigramTokenizer):
        raise UserError("vocab.extend needs a model with a unigram vocabulary, and this one has BPE.")
    letters = len({character for own in characters.values() for character in own})
    learned, known = learn_unigram(lines, characters, 2 * (more + letters) + 100), set(map(old.piece, range(old.size)))
    # The old normaliser stays, and a piece that it would rewrite could never be matched.
    new = [p for p in learned.proto.pieces[3:] if p.piece not in known and old.leaves_alone(p.piece.lstrip("▁"))]
    spelled = _spelled(old, [piece.piece for piece in new])
    worth = [
        math.inf if len(p.piece) == 1 else math.exp(p.score) * (len(own) - 1)
        for p, own in zip(new, spelled, strict=True)
    ]
    if (missing := worth.count(math.inf)) > more:
        raise UserError(f"The model lacks {missing:,} of this text's letters. Set vocab.extend to more than that.")
    chosen = [new[index] for index in np.argsort(-np.array(worth), kind="stable")[:more]]
    pieces = list(old.proto.pieces[3:])
    if old.ids.mask == old.size - 1:  # It keeps its id, so it has to become a piece.
        pieces.append(ModelProto.SentencePiece(piece=MASK, type=ModelProto.SentencePiece.CONTROL))
    shift = math.log(_NEW_TEXT_SHARE)
    return (
        _with_pieces(old, pieces + [ModelProto.SentencePiece(piece=p.piece, score=p.score + shift) for p in chosen])
        if chosen
        else old
    )


def token_sources(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each new id, the old id of the same piece, or else the old ids that spelled it."""
    id_of = {old.piece(token): token for token in range(old.size)}
    pieces = list(map(new.piece, range(new.size)))
    spelled = iter(_spelled(old, [piece for piece in pieces if piece not in id_of]))
    return [[id_of[piece]] if piece in id_of else next(spelled) for piece in pieces]


def _spelled(old: Tokenizer, pieces: Sequence[str]) -> list[list[int]]:
    return [old.encode_part(piece.lstrip("▁"), opens_word=piece[0] == "▁") or [old.ids.unk] for piece in pieces]


def _with_pieces(old: UnigramTokenizer, pieces: Sequence[ModelProto.SentencePiece]) -> UnigramTokenizer:
    proto = ModelProto(normalizer_spec=old.proto.normalizer_spec, pieces=[*old.proto.pieces[:3], *pieces])
    return UnigramTokenizer(proto.SerializeToString(deterministic=True))
