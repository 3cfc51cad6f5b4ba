"""Learn a unigram vocabulary that repeats exactly, keeps joiners, and holds every language's letters."""

import functools
import io
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from xlm_models.errors import UserError
from xlm_models.tokenizers.unigram import NFKC_FIRST, UnigramTokenizer

MAX_LINE_BYTES = 4096
RESERVED = 6  # Five special tokens and the word boundary.
COVERAGE = 0.9995  # Of each language's characters, when the corpus has too many to keep them all.
_THREADS = 8  # The result depends on the number of threads, so it is the same on every machine.
_ZWNJ, _NEXT_LINE = "\u200c", "\x85"


@functools.cache
def _normalizer() -> sentencepiece.SentencePieceNormalizer:
    """SentencePiece's usual rules, less the one that makes a space of Persian's zero-width non-joiner."""
    sentencepiece.set_min_log_level(2)
    rules = dict(sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc").decompile())
    del rules[_ZWNJ]
    rules[_NEXT_LINE] = " "  # `tokenizers` splits words there.
    return sentencepiece.SentencePieceNormalizer(
        norm_map=list(rules.items()), add_dummy_prefix=True, escape_whitespaces=True, remove_extra_whitespaces=True
    )


def count_characters(lines: Sequence[str]) -> Counter[str]:
    text = "".join(unicodedata.normalize("NFKC", line) for line in lines)
    counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
    return Counter({chr(point): int(counts[point]) for point in np.flatnonzero(counts)})


def choose_alphabet(characters: Mapping[str, Counter[str]], size: int) -> set[str]:
    """Every character of every language, if that leaves half of the vocabulary for longer pieces.

    Otherwise the rarest go, but each language keeps those that make up COVERAGE of its own text.
    """
    needed: set[str] = set()
    weight: dict[str, float] = {}
    normalised = functools.cache(lambda character: _normalizer().normalize(character).replace("▁", ""))
    for raw in characters.values():
        counts: Counter[str] = Counter()
        for character, count in raw.items():
            counts.update(dict.fromkeys(normalised(character), count))
        covered, total = 0, counts.total()
        for character, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
            if covered < COVERAGE * total:
                needed.add(character)
            covered += count
            weight[character] = weight.get(character, 0) + count / total
    if size < len(needed) + RESERVED:
        raise UserError(
            f"A vocabulary of {size:,} is too small for this text's {len(needed):,} letters and signs. "
            f"Set vocab.size to at least {len(needed) + RESERVED:,}, "
            f"and better to {2 * len(weight) + RESERVED:,} or more."
        )
    others = sorted(weight.keys() - needed, key=lambda character: (-weight[character], character))
    return needed | set(others[: max(0, (size - RESERVED) // 2 - len(needed))])


def learn_unigram(lines: Iterable[str], characters: Mapping[str, Counter[str]], size: int) -> UnigramTokenizer:
    """A vocabulary of `size` ids, or fewer if the lines cannot fill it.

    `lines` is the sample, none over MAX_LINE_BYTES. `characters` counts each language's whole text.
    """
    alphabet = choose_alphabet(characters, size)
    left_out = {c for counts in characters.values() for c in counts} - alphabet
    outside = {ord(c): " " for c in left_out if not set(_normalizer().normalize(c)) <= alphabet | {"▁"}}
    sample = (unicodedata.normalize("NFKC", line).translate(outside) for line in lines)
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
