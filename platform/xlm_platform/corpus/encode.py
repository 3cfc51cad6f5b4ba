"""Turn text shards into token shards, and sum them up for each language and pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xlm_models.masking import PAIR_OPENERS
from xlm_models.tokenizers import SpecialIds
from xlm_platform.corpus.held_out import Barred, HeldOut, split_shard
from xlm_platform.corpus.ingest.gather import Gathered, Key
from xlm_platform.corpus.manifest import (
    BUCKETS,
    Language,
    Pair,
    Tally,
    Vocabulary,
    padded_tokens,
    read_counts,
    write_counts,
    write_tokens,
)
from xlm_platform.corpus.text_shards import TextShard, count_documents, count_source_lines, holds_pairs, line_sizes
from xlm_platform.corpus.token_shards import read_token_shard, write_token_shard
from xlm_platform.storage.cache import Cache, is_intact, key_of


@dataclass(frozen=True)
class TokenShard:
    """A text shard's training lines as tokens, and what was counted on the way."""

    RECORD_FOLDER: ClassVar[str] = "TokenShard"
    key: str
    path: str
    counts_paths: list[str]  # One for each side.
    tokens: int
    rows: dict[int, int]  # Of pairs, in each bucket.
    documents: int  # These two count the barred lines too.
    all_lines: int
    lines: int
    barred_lines: int
    bytes: int
    characters: int


def encode_shard(cache: Cache, shard: TextShard, vocabulary: Vocabulary, barred: Barred, keep: float) -> TokenShard:
    """Tokenize a shard's training lines and store them, unless an intact result is in the cache already."""
    training, barred_rows = split_shard(cache, shard, barred, keep)
    barred_hashes = np.unique(barred_rows["hash"].to_numpy()).tolist()
    key = key_of(shard.digest, vocabulary.digest, barred_hashes, keep)
    cached = cache.get(TokenShard, key)
    if cached and is_intact(partial(_read_back, cache, vocabulary, cached)):
        return cached

    text = _lines_or_sides(training)
    tokens = vocabulary.tokenizer(cache).encode_stream(text.to_pylist())
    if holds_pairs(training):
        buckets = in_buckets(tokens, vocabulary.ids)
        stored = np.concatenate([tokens[:0], *map(np.ravel, buckets.values())])  # There may be no bucket at all.
        tokens_by_side = _split_sides(tokens, vocabulary.ids)
        rows = {bucket: len(pairs) for bucket, pairs in buckets.items()}
        lines = sum(rows.values())
    else:
        stored = tokens
        tokens_by_side = [tokens]
        rows = {}
        lines = count_source_lines(training)

    encoded = TokenShard(
        key=key,
        path=write_token_shard(cache, stored, vocabulary),
        counts_paths=[write_counts(cache, np.bincount(side)) for side in tokens_by_side],
        tokens=len(tokens),
        rows=rows,
        documents=count_documents(training) + count_documents(barred_rows),
        all_lines=shard.source_lines,
        lines=lines,
        barred_lines=count_source_lines(barred_rows),
        bytes=int(line_sizes(training).sum()),
        characters=pc.sum(pc.utf8_length(text)).as_py() or 0,
    )
    return cache.put(key, encoded)


def _read_back(cache: Cache, vocabulary: Vocabulary, shard: TokenShard) -> None:
    """Read the files that a token shard's record points to, which raises DamagedData if one is damaged."""
    is_bitext = len(shard.counts_paths) > 1
    stored_tokens = padded_tokens(shard.rows) if is_bitext else shard.tokens
    read_token_shard(cache, shard.path, stored_tokens, vocabulary)
    read_counts(cache, vocabulary.size, *shard.counts_paths)


def _lines_or_sides(table: pa.Table) -> pa.ChunkedArray:
    """Return the texts that are tokenized one by one: each line, or each pair's first and then its second side."""
    if holds_pairs(table):
        return pc.list_flatten(pc.split_pattern(table["text"], "\t"))
    return table["text"]


def _split_sides(tokens: np.ndarray, ids: SpecialIds) -> list[np.ndarray]:
    """Split pairs that lie end to end into the tokens of all first sides, and those of all second sides."""
    is_eos = tokens == ids.eos
    sentence_numbers = is_eos.cumsum() - is_eos
    side = sentence_numbers % 2
    return [tokens[side == 0], tokens[side == 1]]


def pair_ends(tokens: np.ndarray, ids: SpecialIds) -> np.ndarray:
    """Return the position after each pair, in pairs that lie end to end. A pair ends with every second </s>."""
    return np.flatnonzero(tokens == ids.eos)[1::2] + 1


def in_buckets(tokens: np.ndarray, ids: SpecialIds) -> dict[int, np.ndarray]:
    """Sort pairs that lie end to end into buckets by length, and return each bucket's pairs as padded rows.

    A pair that is too long for every bucket is left out.
    """
    ends = pair_ends(tokens, ids)
    lengths = np.diff(ends, prepend=0)
    starts = ends - lengths
    bucket_indices = np.searchsorted(BUCKETS, lengths + PAIR_OPENERS)
    fits = bucket_indices < len(BUCKETS)

    buckets = {}
    for index in np.unique(bucket_indices[fits]):
        in_bucket = bucket_indices == index
        columns = np.arange(BUCKETS[index] - PAIR_OPENERS)
        rows = tokens.take(starts[in_bucket, None] + columns, mode="clip")  # [pairs, columns]
        within_pair = columns < lengths[in_bucket, None]
        buckets[BUCKETS[index]] = np.where(within_pair, rows, ids.pad)
    return buckets


def sum_up(
    cache: Cache, key: Key, gathered: Gathered, shards: Sequence[TokenShard], held_out: HeldOut, vocabulary: Vocabulary
) -> Language | Pair | None:
    """Sum up a language's or a pair's shards, and store its validation text.

    Return None if the shards hold nothing to train on.
    """
    paths_by_side = zip(*(shard.counts_paths for shard in shards), strict=True)
    counts_by_side = [read_counts(cache, vocabulary.size, *paths) for paths in paths_by_side]
    counts = np.sum(counts_by_side, axis=0)
    has_only_empty_lines = counts.sum() == counts[vocabulary.ids.eos]
    if has_only_empty_lines:
        return None

    valid_tokens = vocabulary.tokenizer(cache).encode_stream(held_out.sides)
    valid_path = write_tokens(cache, valid_tokens, vocabulary)
    tally = _tally(gathered, shards, counts, held_out, valid_tokens, vocabulary.ids)
    counts_paths = [write_counts(cache, side) for side in counts_by_side]
    shard_paths = [shard.path for shard in shards]
    if len(key) == 2:
        return Pair(
            languages=(key[0], key[1]),
            tally=tally,
            shards=shard_paths,
            shard_rows=[shard.rows for shard in shards],
            valid_path=valid_path,
            counts_paths=(counts_paths[0], counts_paths[1]),
        )
    return Language(
        tally=tally,
        train_lines=sum(shard.lines for shard in shards),
        shards=shard_paths,
        shard_tokens=[shard.tokens for shard in shards],
        valid_path=valid_path,
        valid_text_path=cache.write("text", ".txt", "\n".join(held_out.sides).encode()),
        counts_path=counts_paths[0],
    )


def _tally(
    gathered: Gathered,
    shards: Sequence[TokenShard],
    train_counts: np.ndarray,
    held_out: HeldOut,
    valid_tokens: np.ndarray,
    ids: SpecialIds,
) -> Tally:
    """Count the training and the validation text together. `train_counts` has how often each id occurs."""
    train_lines = sum(shard.lines for shard in shards)
    barred_lines = sum(shard.barred_lines for shard in shards)
    all_lines = sum(shard.all_lines for shard in shards)
    documents = sum(shard.documents for shard in shards)
    if gathered.valid:  # The held-out lines come from files of their own, so every barred line is a copy.
        documents += gathered.valid.documents
        dropped_lines = barred_lines
    else:
        dropped_lines = barred_lines - held_out.source_lines

    valid_lines = held_out.sides
    tokens = int(train_counts.sum()) + len(valid_tokens)
    tokens_without_eos = tokens - int(train_counts[ids.eos]) - len(valid_lines)
    unknown_tokens = train_counts[ids.unk] + (valid_tokens == ids.unk).sum()
    characters = sum(shard.characters for shard in shards) + sum(map(len, valid_lines))
    return Tally(
        documents=documents,
        lines=train_lines + held_out.source_lines,
        bytes=sum(shard.bytes for shard in shards) + sum(len(line.encode()) for line in held_out.lines),
        tokens=tokens,
        tokens_per_character=tokens_without_eos / characters,
        unknown_rate=float(unknown_tokens) / tokens_without_eos,
        held_out_lines=held_out.source_lines,
        dropped_lines=dropped_lines,
        empty=gathered.empty,
        over_limit=all_lines - train_lines - barred_lines,
    )
