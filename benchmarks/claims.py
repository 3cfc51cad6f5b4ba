"""Two of the XLM paper's claims, in miniature: `python -m benchmarks.claims nepali|tlm TEXT [BITEXT]`.

Runs go side by side, a core each, through the loop of `xlm train`. Finished ones are not done again.
"""

import argparse
import math
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from xlm_models.masking import StoredRows, make_batch
from xlm_models.step import as_tensor
from xlm_platform import api
from xlm_platform.corpus.encode import in_buckets
from xlm_platform.corpus.manifest import read_tokens
from xlm_platform.launch.wire import Rank
from xlm_platform.models.checkpoint import Checkpoint
from xlm_platform.models.tensors import read_model
from xlm_platform.settings.pretraining import Job
from xlm_platform.settings.templates import TEMPLATES
from xlm_platform.stream.batches import language_rows
from xlm_platform.train.planning.inputs import RunInputs
from xlm_platform.train.planning.run import Run
from xlm_platform.train.worker.main import work

SEEDS = (0, 1, 2)
ARMS = {"alone": "ne", "with English": "ne, en", "with Hindi": "ne, hi", "with both": "ne, en, hi"}


def trained(job: Job) -> tuple[Run, Checkpoint]:
    """The run and its best checkpoint."""
    run = RunInputs.of(job).open_run(lambda function, items, _: map(function, items))
    run.store("")
    newest = run.checkpoints.load_newest(Checkpoint.verified, print)
    if not run.is_over(newest):
        for _ in work(run, newest, Rank(torch.device("cpu"))):
            pass
    best = run.checkpoints.chosen(print)
    assert best is not None
    return run, best


def nepali_perplexity(job: Job) -> dict[str, float]:
    record = trained(job)[1].record
    score = record.valid["clm"]["ne"]
    return {"perplexity": math.exp(score.loss), "unigram": math.exp(score.unigram_loss), "best step": record.step}


def accuracy_beside_translations(job: Job) -> dict[str, float]:
    """Each token of each held-out sentence is masked in turn. The wrong translation is the one next in length."""
    run, checkpoint = trained(job)
    model, vocabulary, ids = read_model(checkpoint).eval(), run.corpus.vocabulary, run.corpus.vocabulary.ids
    [(name, pair)] = run.corpus.pairs.items()
    tokens = read_tokens(run.cache, pair.valid_path, vocabulary)
    sides = np.split(tokens, np.flatnonzero(tokens == ids.eos) + 1)[:-1]
    table, results = language_rows(run.corpus, "tlm", [name], run.config.languages), {}
    for masked, code in enumerate(pair.languages):
        pairs = sorted(zip(sides[masked::2], sides[1 - masked :: 2], strict=True), key=lambda both: len(both[1]))
        languages = table[:, [masked, 1 - masked]]
        for title, shift in [("true", 0), ("wrong", 1)]:
            rows = [part for index, (own, _) in enumerate(pairs) for part in (own, pairs[index - shift][1])]
            hits = []
            for length, stored in in_buckets(np.concatenate(rows), ids).items():
                if length <= run.plan.seq_len:
                    row, column = np.nonzero((stored == ids.eos).cumsum(1) == 0)
                    batch = make_batch(
                        "tlm",
                        StoredRows(stored[row], ids, [0], mask_rate=1e-9, languages=languages.repeat(len(row), 0)),
                    )
                    batch.tokens[np.arange(len(row)), column + 1] = ids.mask
                    batch = replace(batch, positions=column[:, None] + 1, labels=stored[row, column, None])
                    with torch.no_grad():
                        hits += model.score(batch.map(as_tensor))[1].tolist()
            results[f"{code} beside the {title} one, %"] = 100 * statistics.fmean(hits)
    return results


def show(title: str, results: list[dict[str, float]]) -> None:
    for measure in results[0]:
        values = [result[measure] for result in results]
        each = ", ".join(f"{value:.1f}" for value in values)
        print(
            f"| {title} | {measure} | {statistics.fmean(values):.1f} ± {statistics.stdev(values):.1f} | {each} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["nepali", "tlm"])
    parser.add_argument("text")
    parser.add_argument("bitext", nargs="?", default="")
    parser.add_argument("--storage", default="runs")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    paths = [f"data.text={arguments.text}", f"data.parallel={arguments.bitext}", f"storage={arguments.storage}"]
    job = api.load_job(TEMPLATES / f"study-{arguments.study}.yaml", [*paths, *arguments.set])
    pinned = f"vocab.from={api.prepare(job).vocabulary}"
    measure, arms = (
        (nepali_perplexity, ARMS)
        if arguments.study == "nepali"
        else (accuracy_beside_translations, {"TLM": ", ".join(job.data.languages or ())})
    )
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        started = {
            title: pool.map(
                measure,
                [
                    api.load_job(
                        job,
                        [pinned, f"data.languages=[{codes}]", f"train.seed={seed}", f"name={job.name} {title} {seed}"],
                    )
                    for seed in SEEDS
                ],
            )
            for title, codes in arms.items()
        }
        print("| arm | measure | mean ± standard deviation | seeds |\n|---|---|--:|---|")
        for title, results in started.items():
            show(title, list(results))


if __name__ == "__main__":
    main()
