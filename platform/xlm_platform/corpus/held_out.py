"""Choose a language's validation text: the pieces with the lowest hashes. No vocabulary or seed plays a part."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.ingest import CONTINUES_LINE, SKETCH_SIZE, Text, TextShard, hash_lines, read_shard


@dataclass(frozen=True)
class HeldOut:
    lines: list[str]  # Distinct, in the order of their pieces' hashes, so any first part of them is a fair sample.
    source_lines: int  # Without the later parts of long lines.


def hold_out(cache: Cache, texts: Sequence[Text], share: float, most_bytes: int) -> HeldOut:
    """At most `share` of the bytes and of the distinct lines, and `most_bytes`; but one line if there are two."""
    shards = [shard for text in texts for shard in text.shards]
    distinct = min(_distinct_lines(texts), sum(shard.lines for shard in shards))
    if distinct < 2:
        return HeldOut([], 0)
    most_lines = max(1, int(share * distinct))
    most_bytes = min(most_bytes, int(share * sum(shard.size for shard in shards)))

    chosen: list[tuple[int, str, int]] = []  # Piece, text, start.
    cutoff = 1 << 64
    for shard in sorted(shards, key=lambda shard: shard.lowest_piece):
        if shard.lowest_piece > cutoff:
            break  # So a huge language is not read again.
        table = read_shard(cache, shard)
        lowest = table.take(_lowest_distinct(table, min(most_lines, most_bytes) + 1))
        rows = zip(*(lowest[column].to_pylist() for column in ("piece", "text", "start")), strict=True)
        candidates, chosen = sorted([*chosen, *rows], key=lambda row: row[0]), []
        seen, size = set(), 0
        for piece, line, start in candidates:
            if line in seen:
                continue
            seen.add(line)
            size += len(line.encode())
            if piece > cutoff or (chosen and (size > most_bytes or len(chosen) == most_lines)):
                cutoff = min(cutoff, piece)
                break
            chosen.append((piece, line, start))
    return HeldOut([line for _, line, _ in chosen], sum(start != CONTINUES_LINE for _, _, start in chosen))


def barred_hashes(parts: Iterable[HeldOut]) -> np.ndarray:
    """A line that is held out in one language is kept from the training text of all."""
    return np.unique(hash_lines(line.encode() for part in parts for line in part.lines))


def split_shard(cache: Cache, shard: TextShard, barred: np.ndarray) -> tuple[pa.Table, pa.Table]:
    """The shard's training rows, and the rest."""
    table = read_shard(cache, shard)
    is_barred = np.isin(table["hash"].to_numpy(), barred)
    return table.filter(~is_barred), table.filter(is_barred)


def _lowest_distinct(table: pa.Table, count: int) -> np.ndarray:
    order = np.argsort(table["piece"].to_numpy(), kind="stable")
    _, first = np.unique(table["hash"].to_numpy()[order], return_index=True)
    return order[np.sort(first)[:count]]


def _distinct_lines(texts: Sequence[Text]) -> float:
    """Exact when there are few. Otherwise, k evenly spread hashes below x mean about k / x of them in all."""
    lowest = sorted({value for text in texts for value in text.sketch})[:SKETCH_SIZE]
    return len(lowest) if len(lowest) < SKETCH_SIZE else (SKETCH_SIZE - 1) * 2**64 / lowest[-1]
