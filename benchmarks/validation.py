"""Validation's share of a run on 100 languages at default settings: `python -m benchmarks.validation CORPUS`.

CORPUS is cut into 100 equal parts that stand for languages, so that each has the full amount of held-out text.
`mini` is timed on whole steps and a whole validation. `base` is timed on parts of them, and scaled up.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from xlm_platform import api
from xlm_platform.launch.wire import Rank
from xlm_platform.settings.pretraining import Job, Train
from xlm_platform.storage.lines import read_lines
from xlm_platform.storage.location import Location
from xlm_platform.train.events import Progress, Validated
from xlm_platform.train.planning.inputs import new_run
from xlm_platform.train.worker.main import work

LANGUAGES = 100
TIMED = {"mini": [], "base": ["train={batch_size: 4, valid_tokens: 511}"]}


def write_languages(corpus: Path, folder: Path) -> None:
    lines = [line for path in sorted(corpus.glob("*.txt*")) for line in read_lines(Location.of(path))]
    ends = np.cumsum([len(line.encode()) for line in lines])
    cuts = np.searchsorted(ends, np.linspace(0, ends[-1], LANGUAGES + 1))
    folder.mkdir()
    for number in range(LANGUAGES):
        (folder / f"part{number}x.txt").write_text("\n".join(lines[cuts[number] : cuts[number + 1]]), encoding="utf-8")


def seconds(job: Job) -> tuple[float, float]:
    """Of a step and of a validation, at the default batch and amount of held-out text."""
    default = Train()
    with new_run(job) as run:
        events = work(run, None, Rank(torch.device("cpu")))
        first, second, end = (time.perf_counter() for event in events if isinstance(event, Progress | Validated))
    rows = [-(-train.valid_tokens // (train.seq_len - 1)) for train in (default, job.train)]
    return (second - first) * default.batch_size / job.train.batch_size, (end - second) * rows[0] / rows[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        write_languages(parser.parse_args().corpus, text := Path(scratch, "text"))
        job = {"storage": scratch, "data": {"text": str(text)}, "train": {"steps": 2, "log_every": 1}}
        assert len(api.prepare(job).languages) == LANGUAGES
        print("| | a step, s | a validation, s | its share |\n|---|--:|--:|--:|")
        for size, smaller in TIMED.items():
            step, validation = seconds(api.load_job(job, [f"name={size}", f"model.size={size}", *smaller]))
            share = validation / (validation + step * Train().valid_every)
            print(f"| `{size}` | {step:,.0f} | {validation:,.0f} | {share:.2%} |", flush=True)


if __name__ == "__main__":
    main()
