"""Learn fastBPE's `codes` and `vocab`. Its binding can only apply them, so `tokenizers` finds the merges."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from xlm_models.tokenizers.alphabet import choose_alphabet
from xlm_models.tokenizers.bpe import SPECIALS, BpeTokenizer, Code, in_blocks, piece_of, require_packages
from xlm_models.tokenizers.chunks import Chunks
from xlm_models.tokenizers.merges import WORD_END
from xlm_models.tokenizers.words import Words

# A language with fewer characters than this that XLMTokenizer mishandles has only strays, such as a quoted name.
_STRAY_SHARE = 1e-4
_NO_SIZE_LIMIT = 1 << 30


def learn_bpe(
    lines: Sequence[str], characters: Mapping[str, Counter[str]], size: int, codes: Sequence[Code] | None = None
) -> BpeTokenizer:
    """Learn a vocabulary of `size` ids, or fewer if pairs run out. With `codes`, it has all the pieces that they make.

    `lines` is the sample, and `characters` counts each language's whole text. Every letter and every merge has an id,
    so a word of known letters is never unknown.
    """
    require_packages()
    settings = {"all_scripts": needs_all_scripts(characters)}
    words = Words(**settings)
    letters = choose_alphabet(
        characters,
        normalise=lambda character: "".join(words(character)),
        size=size if codes is None else _NO_SIZE_LIMIT,
        reserved=len(SPECIALS),
        ids_each=2,  # One within a word, and one at its end.
    )
    symbols = sorted(letter + end for letter in letters for end in ("", WORD_END))
    if codes is None:
        codes = _learn_codes(_count_words(lines, Chunks(words)), letters, symbols, size - len(SPECIALS))
    for left, right, _ in codes:
        symbols += [left, right, left + right]

    # The ids go by falling count, so the sample is first encoded with provisional ones.
    pieces = sorted(set(map(piece_of, symbols)))
    provisional = BpeTokenizer(codes, [(piece, 0) for piece in pieces], settings)
    token_counts = np.bincount(provisional.encode_stream(lines), minlength=provisional.size)
    piece_counts = dict(zip(pieces, token_counts[len(SPECIALS) :].tolist(), strict=True))
    by_falling_count = sorted(piece_counts.items(), key=lambda entry: -entry[1])
    return BpeTokenizer(_with_counts(codes, piece_counts), by_falling_count, settings)


def needs_all_scripts(characters: Mapping[str, Counter[str]]) -> bool:
    """Tell whether transformers' XLMTokenizer would mishandle any language's text.

    If not, the vocabulary reads text just as that class does, and exports as one.
    """
    words = Words()
    for counts in characters.values():
        mishandled = sum(count for character, count in counts.items() if words.mishandles(character))
        if mishandled > _STRAY_SHARE * counts.total():
            return True
    return False


def _with_counts(codes: Sequence[Code], piece_counts: Mapping[str, int]) -> list[Code]:
    """Fill in the counts that the codes lack.

    A merge was applied wherever its symbol is left as a piece, or went into a later merge.
    """
    made = Counter(piece_counts)
    for left, right, _ in reversed(codes):
        for part in (left, right):
            made[piece_of(part)] += made[piece_of(left + right)]
    return [(left, right, count or made[piece_of(left + right)]) for left, right, count in codes]


def _count_words(lines: Sequence[str], chunks: Chunks) -> Counter[str]:
    chunk_counts: Counter[str] = Counter()
    for block in in_blocks(lines):
        chunk_counts.update(chunks.cut(block))
    word_counts: Counter[str] = Counter()
    for chunk, words in chunks.words_of(chunk_counts).items():
        for word in words.split():
            word_counts[word] += chunk_counts[chunk]
    return word_counts


def _learn_codes(counts: Counter[str], letters: set[str], symbols: list[str], size: int) -> list[Code]:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    learner = Tokenizer(models.BPE(end_of_word_suffix=WORD_END))
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # Ties go by id, and only special tokens get their ids in a fixed order.
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=symbols, end_of_word_suffix=WORD_END, show_progress=False
    )
    known = (f"{word} " * count for word, count in counts.items() if letters.issuperset(word))
    learner.train_from_iterator(known, trainer)
    # Two merges can spell one symbol, which fastBPE refuses. The first of them stays.
    code_of_symbol: dict[str, Code] = {}
    for left, right in json.loads(learner.to_str())["model"]["merges"]:
        code_of_symbol.setdefault(left + right, (left, right, 0))
    return list(code_of_symbol.values())
