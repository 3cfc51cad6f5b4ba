"""Fine-tuning and embedding XLM-R base, against transformers: `python -m benchmarks.finetune WHAT FOLDER`.

`accuracy` and `speed` take SIB-200's folder, and `embed` a folder of <language>.txt files.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.finetune_peer import ENGLISH, MODEL, Settings, train_peer
from benchmarks.step import fresh_process
from xlm_platform import api
from xlm_platform.evaluate.texts import load_texts
from xlm_platform.finetune.results import trials_of
from xlm_platform.finetune.worker import work
from xlm_platform.launch.wire import Rank
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.load import load
from xlm_platform.tasks.dataset import load_dataset
from xlm_platform.train.events import Progress

LANGUAGES = [ENGLISH, "deu_Latn", "rus_Cyrl", "zho_Hans", "arb_Arab", "hin_Deva", "swh_Latn"]
SEEDS, STEPS, LINES_EACH = 3, 50, 10


def job_for(folder: Path, storage: str, **train: int) -> FinetuneJob:
    task = {"data": str(folder), "languages": LANGUAGES}
    return load(
        FinetuneJob, {"storage": storage, "model": {"from": MODEL}, "task": task, "train": asdict(Settings()) | train}
    )


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with fresh_process() as pool:
        return pool.submit(function, *arguments).result()


def accuracy(folder: Path) -> None:
    """The peer's vocabulary is trimmed to the task's. Ours trains only those rows anyway."""
    with tempfile.TemporaryDirectory() as storage:
        ours = api.finetune(job_for(folder, storage, seeds=SEEDS)).seeds
    theirs = [apart(train_peer, folder, LANGUAGES, seed, True) for seed in range(SEEDS)]
    print("| language | ours | Trainer |\n|---|--:|--:|")
    for code in LANGUAGES:
        values = [[100 * seed[code] for seed in side] for side in (ours, theirs)]
        print(f"| {code} |", *(f"{statistics.fmean(own):.1f} ± {statistics.stdev(own):.1f} |" for own in values))


def our_steps(folder: Path) -> float:
    with tempfile.TemporaryDirectory() as storage:
        job, ticks = job_for(folder, storage, steps=STEPS, valid_every=STEPS, log_every=1), []
        dataset = load_dataset(job.task)
        for event in work(job, dataset, trials_of(job, dataset), Rank(torch.device("cpu"))):
            ticks += [time.perf_counter()] * isinstance(event, Progress)
            if len(ticks) == STEPS:
                break
    return ticks[-1] - ticks[0]


def their_steps(folder: Path) -> float:
    ticks: list[float] = []
    train_peer(folder, [], 0, False, STEPS, lambda: ticks.append(time.perf_counter()))
    return ticks[-1] - ticks[0]


def speed(folder: Path) -> None:
    ours, theirs = apart(our_steps, folder), apart(their_steps, folder)
    print(f"Steps 2 to {STEPS}, untrimmed: ours {ours:.0f} s, the Trainer {theirs:.0f} s: {theirs / ours:.2f}×")


def embedded(texts: list[str], peer: bool) -> tuple[float, np.ndarray]:
    if peer:
        from sentence_transformers import SentenceTransformer

        embed = SentenceTransformer(MODEL, device="cpu").encode
    else:
        model = api.load_model(MODEL)
        embed = lambda own: model.embed(own, truncate=True)  # noqa: E731
    embed(texts[:2])
    start = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - start, vectors


def embed(folder: Path) -> None:
    texts = [line for lines in load_texts(str(folder)).values() for line in lines[:LINES_EACH]]
    (ours, vectors), (theirs, expected) = (apart(embedded, texts, peer) for peer in (False, True))
    alike = (np.abs(vectors - expected).max(1) < 1e-3).mean()
    print(
        f"{len(texts)} lines of {min(map(len, texts))} to {max(map(len, texts)):,} characters: ours {ours:.1f} s, "
        f"sentence-transformers {theirs:.1f} s: {theirs / ours:.2f}×. {alike:.1%} of the vectors agree within 1e-3."
    )


def main() -> None:
    comparisons = {"accuracy": accuracy, "speed": speed, "embed": embed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=comparisons)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    comparisons[arguments.what](arguments.folder.absolute())


if __name__ == "__main__":
    main()
