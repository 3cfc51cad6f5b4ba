"""Turn text shards into token shards, and sum them up for each language and pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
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
from xlm_platform.corpus.text_shards import CONTINUES_LINE, SIDES, STARTS_DOCUMENT, TextShard, line_sizes
from xlm_platform.corpus.token_shards import read_token_shard, write_token_shard
from xlm_platform.storage.cache import Cache, damaged_among, key_of


@dataclass(frozen=True)
class TokenShard:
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
    training, rest = split_shard(cache, shard, barred, keep)
    key = key_of(shard.digest, vocabulary.digest, np.unique(rest["hash"].to_numpy()).tolist(), keep)
    done = cache.get(TokenShard, key)
    if done and not damaged_among([done], partial(_read_back, cache, vocabulary)):
        return done
    paired, rows = SIDES[0] in training.column_names, {}
    text = pc.list_flatten(pc.split_pattern(training["text"], "\t")) if paired else training["text"]
    tokens = vocabulary.tokenizer(cache).encode_stream(text.to_pylist())
    lines, barred_lines = (int((part["start"].to_numpy() != CONTINUES_LINE).sum()) for part in (training, rest))
    if paired:
        buckets = in_buckets(tokens, vocabulary.ids)
        rows, side = {bucket: len(own) for bucket, own in buckets.items()}, _line_numbers(tokens, vocabulary.ids) % 2
        sides = [tokens[side == 0], tokens[side == 1]]
        stored = np.concatenate([tokens[:0], *map(np.ravel, buckets.values())])
    else:
        sides, stored = [tokens], tokens
    return cache.put(
        key,
        TokenShard(
            key=key,
            path=write_token_shard(cache, stored, vocabulary),
            counts_paths=[write_counts(cache, np.bincount(own)) for own in sides],
            tokens=len(tokens),
            rows=rows,
            documents=sum(int((part["start"].to_numpy() == STARTS_DOCUMENT).sum()) for part in (training, rest)),
            all_lines=shard.source_lines,
            lines=sum(rows.values()) if paired else lines,
            barred_lines=barred_lines,
            bytes=int(line_sizes(training).sum()),
            characters=pc.sum(pc.utf8_length(text)).as_py() or 0,
        ),
    )


def _read_back(cache: Cache, vocabulary: Vocabulary, shard: TokenShard) -> None:
    is_bitext = len(shard.counts_paths) > 1
    read_token_shard(cache, shard.path, padded_tokens(shard.rows) if is_bitext else shard.tokens, vocabulary)
    read_counts(cache, vocabulary.size, *shard.counts_paths)


def pair_ends(tokens: np.ndarray, ids: SpecialIds) -> np.ndarray:
    return np.flatnonzero(tokens == ids.eos)[1::2] + 1


def in_buckets(tokens: np.ndarray, ids: SpecialIds) -> dict[int, np.ndarray]:
    """Pairs that lie end to end, as padded rows in each bucket. One that is too long for every bucket is left out."""
    ends = pair_ends(tokens, ids)
    lengths = np.diff(ends, prepend=0)
    chosen, buckets = np.searchsorted(BUCKETS, lengths + PAIR_OPENERS), {}
    for index in np.unique(chosen[chosen < len(BUCKETS)]):
        own, columns = chosen == index, np.arange(BUCKETS[index] - PAIR_OPENERS)
        rows = tokens.take((ends - lengths)[own, None] + columns, mode="clip")
        buckets[BUCKETS[index]] = np.where(columns < lengths[own, None], rows, ids.pad)
    return buckets


def finish(
    cache: Cache, key: Key, gathered: Gathered, shards: Sequence[TokenShard], held_out: HeldOut, vocabulary: Vocabulary
) -> Language | Pair | None:
    """Sum up a language's or a pair's shards. Return None if they hold nothing to train on."""
    ids, paths = vocabulary.ids, [shard.path for shard in shards]
    sides = [read_counts(cache, vocabulary.size, *own) for own in zip(*(s.counts_paths for s in shards), strict=True)]
    counts, train_lines = np.sum(sides, axis=0), sum(shard.lines for shard in shards)
    if counts.sum() == counts[ids.eos]:
        return None
    lines = [side for line in held_out.lines for side in line.split("\t")]
    valid = vocabulary.tokenizer(cache).encode_stream(lines)
    valid_path = write_tokens(cache, valid, vocabulary)

    barred, tokens = sum(shard.barred_lines for shard in shards), int(counts.sum()) + len(valid)
    words = tokens - int(counts[ids.eos]) - len(lines)
    tally = Tally(
        documents=sum(shard.documents for shard in shards) + (gathered.valid.documents if gathered.valid else 0),
        lines=train_lines + held_out.source_lines,
        bytes=sum(shard.bytes for shard in shards) + sum(len(line.encode()) for line in held_out.lines),
        tokens=tokens,
        tokens_per_character=words / (sum(shard.characters for shard in shards) + sum(map(len, lines))),
        unknown_rate=float(counts[ids.unk] + (valid == ids.unk).sum()) / words,
        held_out_lines=held_out.source_lines,
        dropped_lines=barred - (0 if gathered.valid else held_out.source_lines),
        empty=gathered.empty,
        over_limit=sum(shard.all_lines for shard in shards) - train_lines - barred,
    )
    first, *second = (write_counts(cache, own) for own in sides)
    if second:
        return Pair((key[0], key[1]), tally, paths, [shard.rows for shard in shards], valid_path, (first, second[0]))
    text_path = cache.write("text", ".txt", "\n".join(lines).encode())
    return Language(tally, train_lines, paths, [shard.tokens for shard in shards], valid_path, text_path, first)


def _line_numbers(tokens: np.ndarray, ids: SpecialIds) -> np.ndarray:
    return (ends := tokens == ids.eos).cumsum() - ends
