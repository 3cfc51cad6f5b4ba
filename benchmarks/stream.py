"""The stream's speed, and its reads at the size of CC-100: `python -m benchmarks.stream`."""

import itertools
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from xlm_platform import api
from xlm_platform.corpus import token_shards
from xlm_platform.corpus.manifest import Corpus, Language, Tally, Vocabulary
from xlm_platform.corpus.token_shards import write_token_shard
from xlm_platform.settings.pretraining import Job
from xlm_platform.settings.templates import TEMPLATES
from xlm_platform.storage.cache import Cache
from xlm_platform.storage.location import Location
from xlm_platform.stream.batches import Stream
from xlm_platform.train.planning.estimate import estimate
from xlm_platform.train.planning.run import Run

VOCABULARY = Vocabulary("", "", 250_002)
SHARD_TOKENS = 3_500_000  # About what a text shard gives.
STEP = 1_000_000
SPANS = 60


def cc100_sizes(total: float) -> list[int]:
    """100 languages that fall off as CC-100's do: a fifth for the largest, and a thousandth for the median."""
    sizes = np.exp(np.interp(range(100), [0, 1, 25, 50, 75, 99], np.log([55_600, 23_400, 2_800, 320, 70, 10])))
    return (sizes / sizes.sum() * total).astype(int).tolist()


def corpus_of(sizes: list[int], write: Callable[[int], str]) -> Corpus:
    languages = {}
    for index, size in enumerate(sizes):
        shards = np.diff([*range(0, size, SHARD_TOKENS), size]).tolist()
        languages[f"l{index:02}"] = Language(Tally(), size // 30, list(map(write, shards)), shards, "", "", "")
    return Corpus("", VOCABULARY, languages, {}, "")


def speed(job: Job, cache: Cache) -> None:
    """Times the same spans from shards with checksums, and from bare arrays that are read with no check at all."""
    sizes = cc100_sizes(3e8)
    rng = np.random.default_rng(0)
    checked = corpus_of(sizes, lambda count: write_token_shard(cache, rng.integers(4, 250_000, count), VOCABULARY))
    bare = corpus_of(sizes, lambda count: cache.write("tokens", ".bin", rng.integers(4, 250_000, count, "<u4").data))
    for rows, length, ranks in [(8192, 512, 8), (8192, 512, 512), (32, 128, 1)]:
        shaped = api.load_job(job, [f"train.batch_size={rows}", f"train.seq_len={length}"])
        with_checks, without = (Run.planned(shaped, corpus).stream(ranks // 2, ranks) for corpus in (checked, bare))
        rates, costs = [], []
        for start in itertools.islice(with_checks.plan.span_starts(STEP), SPANS):
            rates.append(span_rate(with_checks, start))
            with mock.patch.object(token_shards, "plausible_tokens", lambda *_: True):
                costs.append(span_rate(without, start) / rates[-1] - 1)
        print(
            f"{rows} × {length}, one of {ranks} ranks: {statistics.median(rates) / 1e6:.1f}M tokens/s on one core; "
            f"checksums add {statistics.median(costs):.1%} to the time",
            flush=True,
        )


def span_rate(stream: Stream, start: int) -> float:
    began = time.perf_counter()
    tokens = sum(batch.tokens.size for batch in stream.span_batches(start))
    return tokens / (time.perf_counter() - began)


def reads(stream: Stream, ranks: int) -> None:
    """Of every rank, over one span. The plan says what would be read, so no file is needed."""
    plan, width, sizes, held = stream.plan, VOCABULARY.dtype.itemsize, [], 0
    start, end = plan.span_bounds(STEP)
    [part] = plan.span(start)
    for rank in range(ranks):
        draws = replace(stream, rank=rank, ranks=ranks).draws(part, start)
        own = [size * width for draw in draws for _, _, size in draw.pool.ranges(np.unique(draw.rows))]
        sizes, held = sizes + own, max(held, sum(own))
    trained = (end - start) * plan.batch_size(start) * plan.seq_len * width
    print(
        f"{ranks} ranks read {sum(sizes) / trained:.3f}× the bytes trained on, a median of "
        f"{statistics.median(sizes) / 1e3:.0f} KB at a time, and at most {held / 1e6:.1f} MB each for a span"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = api.load_job(TEMPLATES / "xlm-r-base.yaml", [f"storage={folder}"])
        cache = Cache.under(Location.of(Path(folder)))
        cache.put("cc100", corpus_of(cc100_sizes(3e11), lambda _: f"tokens/{np.random.bytes(16).hex()}.bin"))

        start = time.perf_counter()
        corpus = cache.get(Corpus, "cc100")
        assert corpus is not None
        estimate(run := Run.planned(job, corpus))
        planned = time.perf_counter()
        stream = Run.planned(job, corpus).stream(3, 8)
        located = sum(
            len(list(d.pool.ranges(np.unique(d.rows)))) for p in stream.plan.span(STEP) for d in stream.draws(p, STEP)
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"300G tokens: loading and planning {planned - start:.2f} s; locating {located} ranges at step {STEP:,} "
            f"{time.perf_counter() - planned:.2f} s; peak {peak:.0f} MiB"
        )
        for ranks in (8, 512):
            reads(run.stream(), ranks)
        speed(job, cache)


if __name__ == "__main__":
    main()
