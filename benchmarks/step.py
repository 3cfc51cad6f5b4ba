"""The training step against transformers: `python -m benchmarks.step [--shape NAME ...] [--rounds N]`.

Contenders run in turn, each in a process of its own, on the first GPU if there is one.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from benchmarks.step_contenders import CONTENDERS, HAS_TRAINER
from xlm_models import hardware
from xlm_models.batch import Batch
from xlm_models.config import SIZES, EncoderConfig
from xlm_models.masking import PAIR_OPENERS, StoredRows, make_batch
from xlm_models.measure import matmul_rate
from xlm_models.objectives import MASK_RATE
from xlm_models.step import as_tensor
from xlm_models.tokenizers import SpecialIds


@dataclass(frozen=True)
class Shape:
    size: str
    vocab_size: int
    rows: int
    seq_len: int
    warm_up_steps: int
    timed_steps: int
    xlm: str | None = None  # An objective of XLM's model. None: XLM-R.

    @property
    def config(self) -> EncoderConfig:
        layers, width, heads = SIZES[self.size]
        config = EncoderConfig(self.vocab_size, layers, width, heads, 4 * width, self.seq_len)
        if not self.xlm:
            return config
        return replace(config, layout="xlm", norm_eps=1e-12, objectives=(self.xlm,), languages=tuple("abcdefghijklmno"))

    def batches(self) -> list[Batch[Tensor]]:
        return [self._batch(step).map(as_tensor) for step in range(self.warm_up_steps + self.timed_steps)]

    def _batch(self, step: int) -> Batch[np.ndarray]:
        ids, rng = (SpecialIds.xlm if self.xlm else SpecialIds.xlm_r)(self.vocab_size), np.random.default_rng(step)
        rows = rng.integers(ids.words.start, ids.words.stop, (self.rows, self.seq_len))
        languages = rng.integers(0, 15, (self.rows, 2 if self.xlm == "tlm" else 1)) if self.xlm else None
        if self.xlm == "tlm":  # Padded as in a bucket, for every contender.
            rows = rows[:, PAIR_OPENERS:]
            for row in rows:
                end = len(row) - rng.integers(0, 1 + self.seq_len // 11)
                row[[end // 2, end - 1]], row[end:] = ids.eos, ids.pad
        elif not self.xlm:
            rows[:, 0] = ids.bos
        return make_batch(self.xlm or "mlm", StoredRows(rows, ids, [step], languages=languages))


SHAPES = {
    "mini": Shape("mini", 32_000, 32, 128, warm_up_steps=2, timed_steps=8),
    "base": Shape("base", 250_002, 4, 512, warm_up_steps=1, timed_steps=2),
    "xlm-mlm": Shape("mini", 32_000, 16, 256, warm_up_steps=2, timed_steps=6, xlm="mlm"),
    "xlm-clm": Shape("mini", 32_000, 16, 256, warm_up_steps=2, timed_steps=4, xlm="clm"),
    "xlm-tlm": Shape("mini", 32_000, 64, 64, warm_up_steps=2, timed_steps=6, xlm="tlm"),
    "base-gpu": Shape("base", 250_002, 64, 512, warm_up_steps=5, timed_steps=30),
}


def measure(contender: str, shape: Shape, device: torch.device) -> tuple[float, float] | None:
    """Tokens a second and peak bytes, or None if the contender does not fit."""
    ticks: list[float] = []

    def tick() -> None:
        if device.type == "cuda" and len(ticks) + 1 in (shape.warm_up_steps, shape.warm_up_steps + shape.timed_steps):
            torch.cuda.synchronize()
        if device.type == "cuda" and not ticks:
            torch.cuda.reset_peak_memory_stats()  # The first step compiles, and tries micro-batches.
        ticks.append(time.perf_counter())

    try:
        CONTENDERS[contender](shape.config, shape.batches(), device, tick)
    except torch.OutOfMemoryError:
        return None
    rate = shape.timed_steps * shape.rows * shape.seq_len / (ticks[-1] - ticks[shape.warm_up_steps - 1])
    if device.type == "cuda":
        return rate, torch.cuda.max_memory_allocated()
    return rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if os.uname().sysname == "Darwin" else 1024)


def fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def compare(shape: Shape, contenders: list[str], rounds: int, device: torch.device, ceiling: float) -> None:
    """Print the median over `rounds`. A contender that does not fit gets half the rows until it does."""
    shapes = dict.fromkeys(contenders, shape)
    if device.type == "cuda" and "stock" in shapes:  # Its logits alone would nearly fill 80 GB.
        shapes["stock"] = replace(shape, rows=max(1, shape.rows // 2))
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    with fresh_process() as pool:
        for name in contenders * rounds:
            while (result := pool.submit(measure, name, shapes[name], device).result()) is None:
                shapes[name] = replace(shapes[name], rows=shapes[name].rows // 2)
            results[name].append(result)
            print(f"{name}: {result[0]:,.0f} tokens/s", file=sys.stderr, flush=True)
    medians = {
        name: [statistics.median(column) for column in zip(*runs, strict=True)] for name, runs in results.items()
    }
    config, (first_rate, first_peak) = shape.config, medians[contenders[0]]
    flops = config.flops_per_token(shape.seq_len, 1 if shape.xlm == "clm" else MASK_RATE)
    print(
        f"\n{config.layout} {config.objectives[0]}, {config.layers} × {config.width}, "
        f"vocabulary {config.vocab_size:,}, {flops / 1e6:,.0f} MFLOP a token\n"
    )
    print(
        "| contender | batch | tokens/s | peak GiB | of matmul rate | our speed | our memory |"
        "\n|---|---|--:|--:|--:|--:|--:|"
    )
    for name, (rate, peak) in medians.items():
        print(
            f"| {name} | {shapes[name].rows} × {shape.seq_len} | {rate:,.0f} | {peak / 2**30:.2f} "
            f"| {rate * flops / ceiling:.0%} | {first_rate / rate:.2f}× | {first_peak / peak:.0%} |",
            flush=True,
        )


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=["base-gpu"] if gpu else ["mini", "base"])
    parser.add_argument("--peers", nargs="*", choices=list(CONTENDERS)[1:], default=list(CONTENDERS)[1:])
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    # With several GPUs in sight, the Trainer would spread over all of them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    device = torch.device("cuda:0" if gpu else "cpu")
    with fresh_process() as pool:
        ceiling = pool.submit(
            matmul_rate, device, hardware.best_precision(device), 8192 if device.type == "cuda" else 2048
        ).result()
    name = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{name}, torch {torch.__version__}, measured matmul rate {ceiling / 1e9:,.0f} GFLOP/s")
    if not HAS_TRAINER:
        print("accelerate is not installed, so the peers run in a plain loop instead of the Trainer.")
    for shape in arguments.shape:
        compare(SHAPES[shape], ["ours", *arguments.peers], arguments.rounds, device, ceiling)


if __name__ == "__main__":
    main()
