"""Learn a unigram vocabulary that repeats exactly, keeps joiners, and holds every language's letters."""

import functools
import io
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from xlm_models.tokenizers.alphabet import choose_alphabet
from xlm_models.tokenizers.unigram import NFKC_FIRST, UnigramTokenizer

MAX_LINE_BYTES = 4096
RESERVED = 6  # Five special tokens and the word boundary.
_THREADS = 8  # The result depends on the number of threads, so it is the same on every machine.
_ZWNJ = "\u200c"
_NEXT_LINE = "\x85"


@functools.cache
def _normalizer() -> sentencepiece.SentencePieceNormalizer:
    """Return SentencePiece's usual rules, less the one that makes a space of Persian's zero-width non-joiner."""
    sentencepiece.set_min_log_level(2)
    rules = dict(sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc").decompile())
    del rules[_ZWNJ]
    rules[_NEXT_LINE] = " "  # `tokenizers` splits words there.
    return sentencepiece.SentencePieceNormalizer(
        norm_map=list(rules.items()), add_dummy_prefix=True, escape_whitespaces=True, remove_extra_whitespaces=True
    )


def _normalised_letters(character: str) -> str:
    """Return what the normaliser makes of a character, without word marks."""
    return _normalizer().normalize(character).replace("▁", "")


def learn_unigram(lines: Iterable[str], characters: Mapping[str, Counter[str]], size: int) -> UnigramTokenizer:
    """Learn a vocabulary of `size` ids, or fewer if the lines cannot fill it.

    `lines` is the sample, none over MAX_LINE_BYTES. `characters` counts each language's whole text.
    """
    alphabet = choose_alphabet(characters, _normalised_letters, size, RESERVED)
    # SentencePiece gives an id to every character that it sees, so those outside the alphabet become spaces.
    left_out = set().union(*characters.values()) - alphabet
    unspellable = [character for character in left_out if not alphabet.issuperset(_normalised_letters(character))]
    to_spaces = dict.fromkeys(map(ord, unspellable), " ")
    sample = (unicodedata.normalize("NFKC", line).translate(to_spaces) for line in lines)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=itertools.chain(sample, sorted(alphabet)),  # A letter that the sample missed is still seen.
        model_writer=model,
        normalizer=_normalizer(),
        model_type="unigram",
        vocab_size=size - 2,  # <pad> and <mask> are added around SentencePiece's ids.
        hard_vocab_limit=False,
        character_coverage=1.0,
        required_chars="".join(sorted(alphabet)),
        max_sentence_length=16 * MAX_LINE_BYTES,  # NFKC can lengthen a line.
        num_threads=_THREADS,
        minloglevel=2,
    )
    proto = ModelProto.FromString(model.getvalue())
    proto.normalizer_spec.name = NFKC_FIRST
    return UnigramTokenizer(proto.SerializeToString(deterministic=True))
