"""Learn fastBPE's `codes` and `vocab`. Its binding can only apply them, so `tokenizers` finds the merges."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from xlm_models.tokenizers.alphabet import choose_alphabet
from xlm_models.tokenizers.bpe import SPECIALS, BpeTokenizer, Code, piece_of, require_packages
from xlm_models.tokenizers.chunks import Chunks
from xlm_models.tokenizers.merges import WORD_END
from xlm_models.tokenizers.words import Words

# A language with fewer characters than this that XLMTokenizer mishandles has only strays, such as a quoted name.
_STRAY_SHARE = 1e-4
_LINES_AT_ONCE = 20_000


def learn_bpe(
    lines: Sequence[str], characters: Mapping[str, Counter[str]], size: int, codes: Sequence[Code] | None = None
) -> BpeTokenizer:
    """A vocabulary of `size` ids, or fewer if pairs run out. With `codes`, one of all the pieces that those can make.

    `lines` is the sample, and `characters` counts each language's whole text. Every letter and every merge has an id,
    so a word of known letters is never unknown.
    """
    require_packages()
    settings = {"all_scripts": needs_all_scripts(characters)}
    words = Words(**settings)
    letters = choose_alphabet(
        characters, lambda c: "".join(words(c)), size if codes is None else 1 << 30, len(SPECIALS), ids_each=2
    )
    symbols = sorted(letter + end for letter in letters for end in ("", WORD_END))
    if codes is None:
        codes = _learn_codes(_count_words(lines, Chunks(words)), letters, symbols, size - len(SPECIALS))
    symbols += [symbol for left, right, _ in codes for symbol in (left, right, left + right)]
    pieces = sorted(set(map(piece_of, symbols)))
    uncounted = BpeTokenizer(codes, [(piece, 0) for piece in pieces], settings)
    found = np.bincount(uncounted.encode_stream(lines), minlength=uncounted.size)[len(SPECIALS) :].tolist()
    counts = dict(zip(pieces, found, strict=True))
    return BpeTokenizer(_counted(codes, counts), sorted(counts.items(), key=lambda entry: -entry[1]), settings)


def needs_all_scripts(characters: Mapping[str, Counter[str]]) -> bool:
    """If not, the vocabulary reads text just as transformers' XLMTokenizer does, and exports as one."""
    mishandles = Words().mishandles
    return any(
        sum(count for character, count in own.items() if mishandles(character)) > _STRAY_SHARE * own.total()
        for own in characters.values()
    )


def _counted(codes: Sequence[Code], pieces: Mapping[str, int]) -> list[Code]:
    """A merge was applied wherever its symbol is left as a piece, or went into a later merge."""
    made = Counter(pieces)
    for left, right, _ in reversed(codes):
        for part in (left, right):
            made[piece_of(part)] += made[piece_of(left + right)]
    return [(left, right, count or made[piece_of(left + right)]) for left, right, count in codes]


def _count_words(lines: Sequence[str], chunks: Chunks) -> Counter[str]:
    seen: Counter[str] = Counter()
    for start in range(0, len(lines), _LINES_AT_ONCE):
        seen.update(chunks.cut(lines[start : start + _LINES_AT_ONCE]))
    counts: Counter[str] = Counter()
    for chunk, words in chunks.words_of(seen).items():
        for word in words.split():
            counts[word] += seen[chunk]
    return counts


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
    # Two merges can spell one symbol, which fastBPE refuses.
    merges = json.loads(learner.to_str())["model"]["merges"]
    first = {left + right: index for index, (left, right) in reversed(list(enumerate(merges)))}
    return [(merges[index][0], merges[index][1], 0) for index in sorted(first.values())]
