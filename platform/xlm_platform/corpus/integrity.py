"""Check a prepared corpus before it is trusted. Each check raises DamagedData with all the files that failed it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from xlm_platform.corpus.manifest import Corpus, Language, Pair, read_counts, read_held_out_lines, read_tokens
from xlm_platform.corpus.text_shards import read_shard
from xlm_platform.corpus.token_shards import read_token_shard, stored_bytes
from xlm_platform.runtime.parallel_map import MapStage, ParallelMap
from xlm_platform.storage.cache import Cache, damage_from

_WORTH_RAY_BYTES = 1 << 33  # One core verifies about a gigabyte a second.


def check_corpus(cache: Cache, corpus: Corpus, parallel_map: ParallelMap, thorough: bool = False) -> None:
    """Verify the small files, and the size of each token shard. A `thorough` check reads all shards too.

    Training does not need that, since it verifies each range of a shard when it reads it.
    """
    damaged = _damaged_small_files(cache, corpus) | _shards_of_another_size(cache, corpus)
    if thorough:
        damaged |= _damaged_token_shards(cache, corpus, parallel_map)
        damaged |= _damaged_text_shards(cache, corpus.text_paths, parallel_map)
    if damaged:
        raise cache.damage(*damaged)


def check_text(cache: Cache, paths: Sequence[str], parallel_map: ParallelMap) -> None:
    """Read these text shards to verify them."""
    if damaged := _damaged_text_shards(cache, paths, parallel_map):
        raise cache.damage(*damaged)


def _damaged_small_files(cache: Cache, corpus: Corpus) -> set[str]:
    vocabulary = corpus.vocabulary

    def read_valid_tokens(source: Language | Pair) -> None:
        if source.tally.held_out_lines and not len(read_tokens(cache, source.valid_path, vocabulary)):
            raise cache.damage(source.valid_path)

    def read_valid_text(language: Language) -> None:
        if len(read_held_out_lines(cache, language)) < language.tally.held_out_lines:
            raise cache.damage(language.valid_text_path)

    def read_some_counts(path: str) -> None:
        if not read_counts(cache, vocabulary.size, path).any():
            raise cache.damage(path)

    reads: list[Callable[[], object]] = [partial(vocabulary.read, cache)]
    reads += [partial(read_valid_tokens, source) for source in corpus.sources.values()]
    reads += [partial(read_valid_text, language) for language in corpus.languages.values()]
    reads += [partial(read_some_counts, path) for path in [corpus.counts_path, *corpus.counts_paths]]
    return _union(cache.at_once(damage_from, reads))


def _token_shards(corpus: Corpus) -> list[tuple[str, int]]:
    """List each shard's path and its number of tokens."""
    shards: list[tuple[str, int]] = []
    for source in corpus.sources.values():
        shards += zip(source.shards, source.shard_tokens, strict=True)
    return shards


def _shards_of_another_size(cache: Cache, corpus: Corpus) -> set[str]:
    sizes = cache.sizes("tokens")
    expected = {path: stored_bytes(path, tokens, corpus.vocabulary) for path, tokens in _token_shards(corpus)}
    return {path for path, size in expected.items() if sizes.get(path) != size}


def _damaged_token_shards(cache: Cache, corpus: Corpus, parallel_map: ParallelMap) -> set[str]:
    vocabulary = corpus.vocabulary

    def size(shard: tuple[str, int]) -> int:
        path, tokens = shard
        return stored_bytes(path, tokens, vocabulary)

    def verify(shard: tuple[str, int]) -> set[str]:
        path, tokens = shard
        return damage_from(partial(read_token_shard, cache, path, tokens, vocabulary))

    stage = MapStage("Verifying tokens", size, worth_ray_bytes=_WORTH_RAY_BYTES)
    return _union(parallel_map(verify, _token_shards(corpus), stage))


def _damaged_text_shards(cache: Cache, paths: Sequence[str], parallel_map: ParallelMap) -> set[str]:
    def verify(path: str) -> set[str]:
        return damage_from(partial(read_shard, cache, path))

    sizes = cache.sizes("text")
    stage = MapStage("Verifying text", lambda path: sizes.get(path, 0), worth_ray_bytes=_WORTH_RAY_BYTES)
    return _union(parallel_map(verify, paths, stage))


def _union(sets: Iterable[set[str]]) -> set[str]:
    return set().union(*sets)
