"""Score each objective on the held-out text of each language or pair, beside a unigram model of its training text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import xxhash

from xlm_models import hardware
from xlm_models.batch import IGNORED, Batch
from xlm_models.language_prior import unigram_p
from xlm_models.model import LanguageModel, Model
from xlm_models.objectives import Pairs, make_batch
from xlm_models.step import as_tensor, sum_over_ranks
from xlm_platform.corpus.encode import in_buckets, pair_ends
from xlm_platform.corpus.manifest import Language, Pair, read_counts, read_tokens
from xlm_platform.scores.sampling import PARTS
from xlm_platform.scores.validation import Score, Scores
from xlm_platform.stream.batches import Stream, language_rows
from xlm_platform.stream.plan import Track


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
        self.seq_len = plan.seq_len
        self.unigram = [0.0] * len(self.names)
        shapes: dict[Track, list[tuple[np.ndarray, Batch[np.ndarray]]]] = defaultdict(list)
        for index, (objective, name) in enumerate(self.names):
            batches = list(held_out_batches(stream, objective, name, most_tokens))
            self.unigram[index] = sum(unigram for _, unigram in batches)
            for parts, (batch, _) in zip(_parts_of_targets([batch for batch, _ in batches]), batches, strict=True):
                shapes[Track(objective, batch.tokens.shape[1])].append((index * PARTS + parts, batch))
        own, self.groups = slice(stream.rank, None, stream.ranks), []
        for cells, same_shape in (zip(*group, strict=True) for group in shapes.values()):
            arrays = {name: np.concatenate([b.arrays()[name] for b in same_shape]) for name in same_shape[0].arrays()}
            self.groups.append((np.concatenate(cells)[own], replace(same_shape[0], **arrays).rows(own)))

    @torch.no_grad()
    def __call__(self, model: Model, micro_batch: int, precision: hardware.Precision) -> Scores:
        """A language or pair with no held-out target has no score."""
        assert isinstance(model, LanguageModel)
        device = model.eval().device
        sums = torch.zeros(len(self.names) * PARTS, 3, dtype=torch.float64, device=device)  # Loss, hits and targets.
        with torch.compiler.set_stance("force_eager"), hardware.autocast(device, precision):
            for cells, rows in self.groups:
                at_once = micro_batch * self.seq_len // rows.tokens.shape[1]
                for start in range(0, len(cells), at_once):
                    some = slice(start, start + at_once)
                    batch = rows.rows(some).map(lambda part: as_tensor(part).to(device))
                    cell_of_target = as_tensor(cells[some]).to(device)[batch.labels != IGNORED]
                    losses, hits = model.score(batch)
                    sums.index_add_(0, cell_of_target, torch.stack([losses, hits, torch.ones_like(losses)], 1).double())
        model.train()
        scores: Scores = {}
        totals = sum_over_ranks(sums).reshape(len(self.names), PARTS, 3).cpu().numpy()
        for (objective, name), by_part, unigram in zip(self.names, totals, self.unigram, strict=True):
            loss, hits_in_all, targets = by_part.sum(0).tolist()
            if targets:
                parts = (by_part[:, 0] / by_part[:, 2]).tolist() if targets >= PARTS else []
                score = Score(loss / targets, hits_in_all / targets, unigram / targets, int(targets), parts)
                scores.setdefault(objective, {})[name] = score
        return scores


def _parts_of_targets(batches: Sequence[Batch[np.ndarray]]) -> Iterator[np.ndarray]:
    """For each batch of one language or pair, say in which tenth of all its targets each label lies."""
    total = sum(int((batch.labels != IGNORED).sum()) for batch in batches)
    before = 0
    for batch in batches:
        is_target = batch.labels != IGNORED
        numbers = before + is_target.cumsum().reshape(is_target.shape) - 1
        yield (numbers * PARTS // max(1, total)).astype(np.int32)
        before += int(is_target.sum())
