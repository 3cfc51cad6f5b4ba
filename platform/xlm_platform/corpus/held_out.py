"""Choose validation text: the pieces with the lowest hashes. No vocabulary or seed plays a part."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xlm_platform.corpus.normalise import clean
from xlm_platform.corpus.text_shards import CONTINUES_LINE, SIDES, Text, TextShard, line_sizes, read_shard
from xlm_platform.storage.cache import Cache

_SENTENCE_END, _SHORTEST_SENTENCE_BYTES = r"[.!?…।؟۔]+[\"'”’»)]* |[。！？\t]", 24


@dataclass(frozen=True)
class HeldOut:
    lines: list[str]  # Distinct, in the order of their pieces' hashes, so any first part of them is a fair sample.
    source_lines: int  # Without the later parts of long lines.


def hold_out(cache: Cache, text: Text, share: float, most_bytes: int, order: str = "piece") -> HeldOut:
    """At most `share` of the bytes and of the distinct lines, and `most_bytes`; but one line if there are two."""
    if text.distinct_lines < 2 and share < 1:
        return HeldOut([], 0)
    most_lines = text.lines if share == 1 else max(1, int(share * text.distinct_lines))
    most_bytes = min(most_bytes, int(share * text.size))

    chosen: list[tuple[int, str, int]] = []  # Piece, text, start.
    cutoff = 1 << 64
    for shard in sorted(text.shards, key=lambda shard: shard.lowest[order]):
        if shard.lowest[order] > cutoff:
            break  # So a huge language is not read again.
        table = read_shard(cache, shard.path)
        lowest = table.take(_lowest_distinct(table, order, cutoff, most_lines, most_bytes))
        rows = zip(*(lowest[column].to_pylist() for column in (order, "text", "start")), strict=True)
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


@dataclass(frozen=True)
class Barred:
    """What is held out anywhere, and so kept from all training text.

    Bitext often has the sentences that the text has in paragraphs. So where there is any, they are compared too.
    """

    hashes: np.ndarray  # Sorted.
    by_sentence: bool = False

    @classmethod
    def of(cls, cache: Cache, parts: Iterable[HeldOut], valid: Iterable[Text], by_sentence: bool) -> "Barred":
        text, hashes = clean([side.encode() for part in parts for line in part.lines for side in line.split("\t")])
        found = [hashes, *([_sentences(text)[1]] if by_sentence else [])]
        for table in (read_shard(cache, shard.path) for own in valid for shard in own.shards):
            found += [table["hash"].to_numpy(), *([_sentences(table["text"])[1]] if by_sentence else [])]
        return cls(np.unique(np.concatenate(found)), by_sentence)

    def rows(self, table: pa.Table) -> np.ndarray:
        barred = np.zeros(len(table), bool)
        for column in SIDES if SIDES[0] in table.column_names else ["hash"]:
            barred |= self._has(table[column].to_numpy())
        if self.by_sentence:
            rows, hashes = _sentences(table["text"])
            barred[rows[self._has(hashes)]] = True
        return barred

    def _has(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.hashes):
            return np.zeros(len(hashes), bool)
        return self.hashes[self.hashes.searchsorted(hashes) % len(self.hashes)] == hashes


def split_shard(cache: Cache, shard: TextShard, barred: Barred, keep: float) -> tuple[pa.Table, pa.Table]:
    """The shard's training rows, and its barred ones. Training gets the highest pieces, up to `keep` of the bytes."""
    table = read_shard(cache, shard.path)
    is_barred = barred.rows(table)
    training = table.filter(~is_barred) if is_barred.any() else table
    if keep < 1:
        order = np.argsort(~training["piece"].to_numpy(), kind="stable")
        sizes, chance = line_sizes(training)[order], int(shard.digest[:8], 16) / 16**8
        # The last line goes in by chance, or many small shards would each round down to nothing.
        training = training.take(np.sort(order[sizes.cumsum() - chance * sizes <= keep * shard.size]))
    return training, table.filter(is_barred)


def _sentences(lines: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each sentence's line and hash. Short ones, such as "Thank you", are no copies."""
    split = pc.split_pattern_regex(lines, _SENTENCE_END)
    sentences = pc.list_flatten(split)
    long = pc.binary_length(sentences).to_numpy() >= _SHORTEST_SENTENCE_BYTES
    _, hashes = clean(sentences.filter(long).cast(pa.binary()).to_pylist())
    return pc.list_parent_indices(split).to_numpy()[long], hashes


def _lowest_distinct(table: pa.Table, column: str, cutoff: int, most_lines: int, most_bytes: int) -> np.ndarray:
    """The rows that could be chosen, and one more."""
    values = table[column].to_numpy()
    order = np.flatnonzero(values <= min(cutoff, (1 << 64) - 1))
    order = order[np.argsort(values[order], kind="stable")]
    order = order[np.sort(np.unique(table["hash"].to_numpy()[order], return_index=True)[1])]
    fitting = int(line_sizes(table)[order].cumsum().searchsorted(most_bytes, "right"))
    return order[: min(most_lines, max(1, fitting)) + 1]
