"""Score each objective on the held-out text of each language or pair, beside a unigram model of its training text."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import xxhash

from xlm_models import hardware
from xlm_models.batch import IGNORED, Batch
from xlm_models.heads import LanguageModel, Model
from xlm_models.objectives import Pairs, make_batch
from xlm_models.step import as_tensor, sum_over_ranks
from xlm_models.unigram import unigram_p
from xlm_platform.corpus.encode import in_buckets, pair_ends
from xlm_platform.corpus.manifest import Language, Pair, read_counts, read_tokens
from xlm_platform.stream.batches import Stream, language_rows
from xlm_platform.stream.plan import Track
from xlm_platform.train.events import Score, Scores


def _held_out_pairs(stream: Stream, pair: Pair, most_tokens: int) -> list[np.ndarray]:
    """The rows of each bucket, each twice, to go both ways."""
    vocabulary = stream.corpus.vocabulary
    tokens = read_tokens(stream.cache, pair.valid_path, vocabulary)
    ends = pair_ends(tokens, vocabulary.ids)
    enough = ends[: ends.searchsorted(most_tokens // 2) + 1].max(initial=0)
    buckets = in_buckets(tokens[:enough], vocabulary.ids)
    return [np.repeat(rows, 2, axis=0) for length, rows in buckets.items() if length <= stream.plan.seq_len]


def _held_out_rows(stream: Stream, language: Language, most_tokens: int) -> np.ndarray:
    vocabulary, length = stream.corpus.vocabulary, stream.plan.text_len
    tokens = read_tokens(stream.cache, language.valid_path, vocabulary)[: -(-most_tokens // length) * length]
    rows = np.pad(tokens, (0, -len(tokens) % length), constant_values=vocabulary.ids.pad).reshape(-1, length)
    return np.pad(rows, ((0, 0), (int(stream.plan.opened), 0)), constant_values=vocabulary.ids.bos)


def held_out_batches(
    stream: Stream, objective: str, name: str, most_tokens: int
) -> Iterator[tuple[Batch[np.ndarray], float]]:
    """Rows as in training but padded, and the unigram loss of their targets. The masks do not depend on the seed."""
    cache, corpus, vocabulary = stream.cache, stream.corpus, stream.corpus.vocabulary
    ids, key = vocabulary.ids, xxhash.xxh3_64_intdigest(name.encode())
    if objective == "tlm":
        groups, paths = _held_out_pairs(stream, corpus.pairs[name], most_tokens), [*corpus.pairs[name].counts_paths]
    else:
        language = corpus.languages[name]
        groups, paths = [_held_out_rows(stream, language, most_tokens)], [language.counts_path]
    log_p = np.log([unigram_p(read_counts(cache, vocabulary.size, path), ids, objective == "clm") for path in paths])
    table = language_rows(corpus, objective, [name], stream.embedded)
    for number, rows in enumerate(groups):
        swapped = np.arange(len(rows)) % 2 == 1
        languages = None if table is None else table.repeat(len(rows), axis=0)
        batch = make_batch(objective, rows, ids, [key, number], languages=languages, swapped=swapped)
        targets, sides = batch.labels != IGNORED, np.zeros_like(batch.labels)
        if objective == "tlm":
            sides = np.take_along_axis(Pairs.of(rows, swapped, ids).sides, np.asarray(batch.positions), 1)
        yield replace(batch, real=batch.tokens != ids.pad), -float(log_p[sides[targets], batch.labels[targets]].sum())


class Validation:
    """Each rank scores its own rows and the sums are added, so no row is padded in or counted twice."""

    def __init__(self, stream: Stream, most_tokens: int) -> None:
        plan = stream.plan
        self.names = [(objective, name) for objective in plan.objectives for name in plan.sources(Track(objective, 0))]
        self.unigram, self.targets, self.seq_len = [0.0] * len(self.names), [0] * len(self.names), plan.seq_len
        shapes: dict[Track, list[tuple[int, Batch[np.ndarray]]]] = {}
        for index, (objective, name) in enumerate(self.names):
            for batch, unigram in held_out_batches(stream, objective, name, most_tokens):
                self.unigram[index] += unigram
                self.targets[index] += int((batch.labels != IGNORED).sum())
                shapes.setdefault(Track(objective, batch.tokens.shape[1]), []).append((index, batch))
        own, self.groups = slice(stream.rank, None, stream.ranks), []
        for indices, batches in (zip(*group, strict=True) for group in shapes.values()):
            owners = np.repeat(indices, [len(batch.tokens) for batch in batches])
            joined = {name: np.concatenate([b.arrays()[name] for b in batches]) for name in batches[0].arrays()}
            self.groups.append((torch.tensor(owners[own]), replace(batches[0], **joined).rows(own).map(as_tensor)))

    @torch.no_grad()
    def __call__(self, model: Model, micro_batch: int, precision: hardware.Precision) -> Scores:
        """A language or pair with no held-out target has no score."""
        assert isinstance(model, LanguageModel)
        device = model.eval().device
        sums = torch.zeros(len(self.names), 2, dtype=torch.float64, device=device)
        with torch.compiler.set_stance("force_eager"), hardware.autocast(device, precision):
            for owners, rows in self.groups:
                at_once = micro_batch * self.seq_len // rows.tokens.shape[1]
                for start in range(0, len(owners), at_once):
                    batch = rows.rows(slice(start, start + at_once)).map(lambda part: part.to(device))
                    of_target = (
                        owners[start : start + at_once].to(device).repeat_interleave((batch.labels != IGNORED).sum(1))
                    )
                    sums.index_add_(0, of_target, torch.stack([part.double() for part in model.score(batch)], dim=1))
        model.train()
        scores: Scores = {}
        totals = zip(self.names, sum_over_ranks(sums).tolist(), self.unigram, self.targets, strict=True)
        for (objective, name), (loss, hits), unigram, n in totals:
            if n:
                scores.setdefault(objective, {})[name] = Score(loss / n, hits / n, unigram / n, n)
        return scores
