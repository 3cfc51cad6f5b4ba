"""Score each language's held-out text on fixed masks, beside a unigram model of its training text."""

import numpy as np
import torch
import xxhash

from xlm_models import hardware
from xlm_models.heads import MaskedLM
from xlm_models.objectives import IGNORED, Batch, mask_tokens
from xlm_models.step import sum_over_ranks
from xlm_models.unigram import unigram_p
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.manifest import Corpus, read_counts
from xlm_platform.train.events import Score


def masked_held_out(cache: Cache, corpus: Corpus, code: str, seq_len: int, most_tokens: int) -> Batch[np.ndarray]:
    """Rows as in training, the last one padded. The masks depend on the language alone, not on a run's seed."""
    ids, length = corpus.vocabulary.ids, seq_len - 1
    tokens = np.frombuffer(cache.read(corpus.languages[code].valid_path), corpus.vocabulary.dtype).astype(np.int64)
    tokens = tokens[: -(-most_tokens // length) * length]
    rows = np.pad(tokens, (0, -len(tokens) % length), constant_values=ids.pad).reshape(-1, length)
    rows = np.pad(rows, ((0, 0), (1, 0)), constant_values=ids.bos)
    return mask_tokens(rows, ids, [xxhash.xxh3_64_intdigest(code.encode())])


class Validation:
    """Each rank scores its own rows and the sums are added, so no row is padded in or counted twice."""

    def __init__(
        self, cache: Cache, corpus: Corpus, seq_len: int, most_tokens: int, rank: int = 0, ranks: int = 1
    ) -> None:
        self.codes, self.pad = list(corpus.languages), corpus.vocabulary.ids.pad
        batches = [masked_held_out(cache, corpus, code, seq_len, most_tokens) for code in self.codes]
        self.unigram, self.targets = [], []
        for language, batch in zip(corpus.languages.values(), batches, strict=True):
            labels = batch.labels[batch.labels != IGNORED]
            counts = read_counts(cache, language.counts_path, corpus.vocabulary.size)
            self.unigram.append(-float(np.log(unigram_p(counts, corpus.vocabulary.ids)[labels]).sum()))
            self.targets.append(len(labels))
        owners = np.repeat(np.arange(len(batches)), [len(batch.tokens) for batch in batches])
        self.owners = torch.tensor(owners[rank::ranks])
        self.rows = Batch(*(torch.tensor(np.concatenate(parts)[rank::ranks]) for parts in zip(*batches, strict=True)))

    @torch.no_grad()
    def __call__(self, model: MaskedLM, micro_batch: int, precision: hardware.Precision) -> dict[str, Score]:
        """A language with no held-out target has no score."""
        device = model.eval().device
        sums = torch.zeros(len(self.codes), 2, dtype=torch.float64, device=device)
        with torch.compiler.set_stance("force_eager"), hardware.autocast(device, precision):
            for start in range(0, len(self.owners), micro_batch):
                rows = slice(start, start + micro_batch)
                batch = Batch(*(part[rows].to(device) for part in self.rows))
                owners = self.owners[rows].to(device).repeat_interleave((batch.labels != IGNORED).sum(1))
                losses, hits = model.score(batch, batch.tokens != self.pad)
                sums.index_add_(0, owners, torch.stack([losses.double(), hits.double()], dim=1))
        model.train()
        totals = zip(self.codes, sum_over_ranks(sums).tolist(), self.unigram, self.targets, strict=True)
        return {code: Score(loss / n, hits / n, unigram / n, n) for code, (loss, hits), unigram, n in totals if n}
