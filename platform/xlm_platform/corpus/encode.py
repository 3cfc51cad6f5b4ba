"""Turn text shards into token shards, and sum them up for each language."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xlm_models.errors import UserError
from xlm_models.tokenizers.unigram import UnigramTokenizer
from xlm_platform.corpus.cache import Cache, key_of
from xlm_platform.corpus.held_out import HeldOut, split_shard
from xlm_platform.corpus.ingest import CONTINUES_LINE, TextShard
from xlm_platform.corpus.manifest import Language, Vocabulary, read_counts, write_counts


@dataclass(frozen=True)
class TokenShard:
    key: str
    path: str
    counts_path: str
    tokens: int
    lines: int
    barred_lines: int


_tokenizer = functools.lru_cache(1)(UnigramTokenizer)


def encode_shard(cache: Cache, shard: TextShard, vocabulary: Vocabulary, barred: np.ndarray) -> TokenShard:
    training, rest = split_shard(cache, shard, barred)
    key = key_of(shard.digest, vocabulary.digest, np.unique(rest["hash"].to_numpy()).tolist())
    if done := cache.get(TokenShard, key):
        return done
    tokens = _tokenizer(cache.read(vocabulary.path)).encode_stream(training["text"].to_pylist())
    path = cache.write("tokens", ".bin", tokens.astype(vocabulary.dtype).tobytes())
    lines, barred_lines = (int((part["start"].to_numpy() != CONTINUES_LINE).sum()) for part in (training, rest))
    return cache.put(
        key, TokenShard(key, path, write_counts(cache, np.bincount(tokens)), len(tokens), lines, barred_lines)
    )


def finish_language(
    cache: Cache, code: str, documents: int, shards: Sequence[TokenShard], held_out: HeldOut, vocabulary: Vocabulary
) -> Language:
    counts = np.zeros(vocabulary.size, np.int64)
    for shard in shards:
        counts += read_counts(cache, shard.counts_path, vocabulary.size)
    if counts.sum() == counts[vocabulary.ids.eos]:
        raise UserError(
            f"No text is left to train {code} on: its lines are invisible characters, or held out in another language. "
            "Add text, or leave it out of data.languages."
        )
    valid = _tokenizer(cache.read(vocabulary.path)).encode_stream(held_out.lines)
    unknown = counts[vocabulary.ids.unk] + (valid == vocabulary.ids.unk).sum()
    return Language(
        documents=documents,
        train_lines=sum(shard.lines for shard in shards),
        valid_lines=held_out.source_lines,
        dropped_lines=sum(shard.barred_lines for shard in shards) - held_out.source_lines,
        valid_tokens=len(valid),
        unknown_rate=float(unknown / (counts.sum() + len(valid))),
        shards=[shard.path for shard in shards],
        shard_tokens=[shard.tokens for shard in shards],
        valid_path=cache.write("tokens", ".bin", valid.astype(vocabulary.dtype).tobytes()),
        counts_path=write_counts(cache, counts),
    )
