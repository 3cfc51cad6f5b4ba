"""The values that a job leaves to its recipe, and the phase that a job describes."""

from xlm_platform.corpus.manifest import Corpus
from xlm_platform.corpus.temperature import temperature_shares
from xlm_platform.job import Job
from xlm_platform.stream.plan import Phase, Schedule, span_length

LONGEST_WARM_UP = 15_000


def peak_lr(job: Job) -> float:
    """6e-4 for XLM-R base at 8,192 × 512; less for a wider or deeper model, or a smaller batch."""
    if job.train.lr is not None:
        return job.train.lr
    layers, width, _ = job.model.shape
    batch = job.train.batch_size * job.train.seq_len / (8192 * 512)
    return float(f"{min(3e-3, 6e-4 * (768 / width) * (12 / layers) ** 0.5 * batch**0.25):.2g}")


def language_shares(job: Job, corpus: Corpus) -> dict[str, float]:
    by_tokens = job.data.unit == "tokens"
    sizes = {code: own.train_tokens if by_tokens else max(1, own.train_lines) for code, own in corpus.languages.items()}
    return temperature_shares(sizes, job.data.alpha)


def phase_from(start: int, job: Job, corpus: Corpus) -> Phase:
    """The steps from `start` to train.steps: a linear warm-up, then a linear decay to zero."""
    train, steps = job.train, job.train.steps - start
    warm_up = train.warmup_steps
    if warm_up is None or (start and warm_up > steps // 10):  # A short later phase must not be all warm-up.
        warm_up = min(LONGEST_WARM_UP, steps // 10)
    lr = Schedule([start - 1, start + max(1, warm_up) - 1, train.steps], [0.0, peak_lr(job), 0.0])
    span = span_length(train.batch_size * train.seq_len)
    return Phase(start, train.steps, span, train.batch_size, language_shares(job, corpus), lr)
