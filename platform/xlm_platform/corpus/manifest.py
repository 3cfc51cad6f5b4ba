"""What a prepared corpus holds, and how its files are read."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import xxhash

from xlm_models.config import VocabularyKind
from xlm_models.masking import PAIR_OPENERS
from xlm_models.tokenizers import SpecialIds, Tokenizer
from xlm_models.tokenizers.load import load_tokenizer
from xlm_platform.storage.cache import Cache, DamagedData, key_of

# The lengths that TLM's rows are padded to: seven to an octave, so that under a tenth of any row is padding.
BUCKETS = sorted({math.ceil(2 ** (step / 7)) for step in range(14, 15 * 7 + 1)})


@dataclass(frozen=True)
class Vocabulary:
    """A stored vocabulary: where its files are, and what is known without reading them."""

    RECORD_FOLDER: ClassVar[str] = "Vocabulary"
    folder: str
    digest: str
    size: int
    kind: VocabularyKind = "unigram"
    files: tuple[str, ...] = ()
    mask: int | None = None

    @property
    def ids(self) -> SpecialIds:
        if self.kind == "bpe":
            return SpecialIds.xlm(self.size)
        return SpecialIds.xlm_r(self.size, self.mask)

    @property
    def dtype(self) -> np.dtype:
        """How a token is stored."""
        return np.dtype("<u2" if self.size <= 1 << 16 else "<u4")

    def read(self, cache: Cache) -> dict[str, bytes]:
        """Read the vocabulary's files, and verify them by its digest."""
        try:
            files = {name: cache.read(f"{self.folder}/{name}") for name in self.files}
        except DamagedData:
            raise cache.damage(self.folder) from None
        if vocabulary_digest(files) != self.digest:
            raise cache.damage(self.folder)
        return files

    def tokenizer(self, cache: Cache) -> Tokenizer:
        """Load the tokenizer. A process keeps the last one, which takes a second to build and caches its words."""
        return _tokenizer(tuple(self.read(cache).items()))


def vocabulary_digest(files: Mapping[str, bytes]) -> str:
    return key_of({name: xxhash.xxh3_128_hexdigest(content) for name, content in files.items()})


@functools.lru_cache(1)
def _tokenizer(files: tuple[tuple[str, bytes], ...]) -> Tokenizer:
    return load_tokenizer(dict(files))


@dataclass(frozen=True)
class Tally:
    """How much of a language or pair was kept, in training and validation together. A pair counts as a line."""

    documents: int = 0
    lines: int = 0
    bytes: int = 0
    tokens: int = 0
    tokens_per_character: float = 0.0
    unknown_rate: float = 0.0
    held_out_lines: int = 0
    dropped_lines: int = 0  # Further copies of lines that are held out.
    empty: int = 0  # Records with no text, and pairs with a blank side.
    over_limit: int = 0  # Lines beyond data.max_bytes, and pairs too long for any model.


@dataclass(frozen=True)
class Language:
    """The prepared text of one language. A shard holds its lines end to end, each closed by </s>."""

    tally: Tally
    train_lines: int
    shards: list[str]
    shard_tokens: list[int]
    valid_path: str
    valid_text_path: str
    counts_path: str  # How often each id occurs in the training part.

    @property
    def train_tokens(self) -> int:
        return sum(self.shard_tokens)


@dataclass(frozen=True)
class Pair:
    """The prepared bitext of two languages.

    A shard holds one bucket after another. A row is `a </s> b </s>`, padded to two less than its bucket.
    """

    languages: tuple[str, str]  # Of a and b.
    tally: Tally
    shards: list[str]
    shard_rows: list[dict[int, int]]  # In each bucket.
    valid_path: str  # Sides end to end, with no padding.
    counts_paths: tuple[str, str]

    @functools.cached_property
    def rows(self) -> dict[int, int]:
        """The number of pairs in each bucket, over all shards."""
        buckets = sorted({bucket for rows in self.shard_rows for bucket in rows})
        return {bucket: sum(rows.get(bucket, 0) for rows in self.shard_rows) for bucket in buckets}

    @property
    def shard_tokens(self) -> list[int]:
        """The tokens that each shard stores, padding included."""
        return [padded_tokens(rows) for rows in self.shard_rows]


def padded_tokens(rows: Mapping[int, int]) -> int:
    """Count the tokens that are stored for so many pairs in each bucket."""
    return sum(count * (bucket - PAIR_OPENERS) for bucket, count in rows.items())


@dataclass(frozen=True)
class Corpus:
    """All that was prepared for a job: a vocabulary, and the tokens of each language and pair."""

    RECORD_FOLDER: ClassVar[str] = "Corpus"
    digest: str  # Of the tokens, wherever they are stored and whichever files they came from.
    vocabulary: Vocabulary
    languages: dict[str, Language]
    pairs: dict[str, Pair]
    counts_path: str  # Of all training text.
    text_paths: list[str] = field(default_factory=list)  # What it was made from, which `xlm clean` then keeps.
    training_text: dict[str, list[str]] = field(default_factory=dict)  # The same without data.valid, by source.
    left_out: list[str] = field(default_factory=list)  # Languages and pairs of which no text was left to train on.

    @property
    def sources(self) -> dict[str, Language | Pair]:
        return {**self.languages, **self.pairs}

    @property
    def counts_paths(self) -> list[str]:
        """The files with the token counts of each language, and of each side of each pair."""
        of_languages = [language.counts_path for language in self.languages.values()]
        of_pairs = [path for pair in self.pairs.values() for path in pair.counts_paths]
        return of_languages + of_pairs

    @property
    def codes(self) -> list[str]:
        """The codes of all languages, including those that only the bitext has."""
        in_pairs = {code for pair in self.pairs.values() for code in pair.languages}
        return sorted(in_pairs.union(self.languages))


def corpus_with_digest(cache: Cache, digest: str) -> Corpus | None:
    return next((corpus for corpus in cache.all(Corpus).values() if corpus.digest == digest), None)


def plausible_tokens(tokens: np.ndarray, vocabulary: Vocabulary) -> bool:
    """Tell whether text could have given these ids. In both kinds of vocabulary 0 is <s>, which is never stored."""
    return not len(tokens) or (tokens.min() > 0 and tokens.max() < vocabulary.size)


def read_tokens(cache: Cache, path: str, vocabulary: Vocabulary) -> np.ndarray:
    """Read held-out tokens. Format 1 has no checksum for them, so they must at least look like whole lines."""
    content = cache.read(path)
    if len(content) % vocabulary.dtype.itemsize:
        raise cache.damage(path)
    tokens = np.frombuffer(content, vocabulary.dtype)
    ends_within_line = len(tokens) > 0 and tokens[-1] != vocabulary.ids.eos
    if ends_within_line or not plausible_tokens(tokens, vocabulary):
        raise cache.damage(path)
    return tokens.astype(np.int64)


def read_held_out_lines(cache: Cache, language: Language) -> list[str]:
    try:
        text = cache.read(language.valid_text_path).decode()
    except UnicodeDecodeError:
        raise cache.damage(language.valid_text_path) from None
    return text.split("\n") if text else []


def write_tokens(cache: Cache, tokens: np.ndarray, vocabulary: Vocabulary) -> str:
    return cache.write("tokens", ".bin", tokens.astype(vocabulary.dtype).tobytes())


def write_counts(cache: Cache, counts: np.ndarray) -> str:
    """Store how often each id occurs: first all the ids that do, and then their counts."""
    ids = np.flatnonzero(counts)
    return cache.write("counts", ".bin", np.stack([ids, counts[ids]]).astype("<i8").tobytes())


def read_counts(cache: Cache, vocab_size: int, *paths: str) -> np.ndarray:
    """Add up the counts in these files."""
    total = np.zeros(vocab_size, np.int64)
    for path in paths:
        ids, counts = _read_sparse_counts(cache, path, vocab_size)
        total[ids] += counts
    return total


def _read_sparse_counts(cache: Cache, path: str, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Read the ids that occur, and their counts. Format 1 has no checksum, so they must at least be plausible."""
    content = cache.read(path)
    if len(content) % 16:  # An id and its count take eight bytes each.
        raise cache.damage(path)
    ids, counts = np.frombuffer(content, "<i8").reshape(2, -1)
    ids_rise_within_vocabulary = (np.diff(ids, prepend=0, append=vocab_size) > 0).all()
    if not ids_rise_within_vocabulary or (counts <= 0).any():
        raise cache.damage(path)
    return ids, counts
