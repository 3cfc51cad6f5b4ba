"""The memory that `xlm plan` foretells, beside what `xlm train` takes: `python -m benchmarks.memory CORPUS [CASE…]`.

What is taken is the peak of the proportional memory of the worker and of the Ray Data tasks that feed it.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

import psutil

from xlm_platform import api
from xlm_platform.runtime.processes import kill_all, with_descendants
from xlm_platform.storage.lines import read_lines
from xlm_platform.storage.location import Location

XLM_R = "vocab.from=FacebookAI/xlm-roberta-base"
SHORT = ["train.steps=4", "train.checkpoint_every=2", "train.valid_tokens=128"]
CASES = {
    "tiny": ["model.size=tiny", "train.batch_size=32", "train.seq_len=128", *SHORT],
    "mini": ["model.size=mini", "train.batch_size=32", "train.seq_len=512", *SHORT],
    "base": ["model.size=base", "train.batch_size=4", "train.seq_len=256", *SHORT],
    "languages": ["recipe=modern", "model.size=tiny", "train.batch_size=32", "train.seq_len=128", *SHORT],
    "batch": ["model.size=tiny", "train.batch_size=32768", "train.seq_len=512"],
}
MANY_LANGUAGES = 1000
SECONDS_OF_BATCH = 100  # A step of the case `batch` takes far longer, but its stream is full by then.


def write_many_languages(corpus: Path, folder: Path) -> Path:
    """Cut the corpus into 1,000 files of up to 100 lines, each of which counts as a language."""
    folder.mkdir()
    texts = [list(filter(None, read_lines(Location.of(path)))) for path in sorted(corpus.glob("*.txt*"))]
    for number in range(MANY_LANGUAGES):
        part, language = divmod(number, len(texts))
        lines = texts[language][part :: MANY_LANGUAGES // len(texts) + 1][:100]
        (folder / f"l{number:04}.txt").write_text("\n".join(lines), encoding="utf-8")
    return folder


def workers_bytes(command: psutil.Process) -> int:
    total = 0
    for process in command.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith(("ray::RayTrainW", "ray::Read")):
                total += process.memory_full_info().pss
    return total


def peak_bytes(job: Path, overrides: list[str], seconds: float) -> int:
    arguments = [sys.executable, "-m", "xlm_platform", "train", job, *overrides]
    command = psutil.Popen(arguments, stdout=DEVNULL, stderr=DEVNULL)
    deadline = time.monotonic() + seconds
    peak = 0
    while command.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, workers_bytes(command))
        time.sleep(0.1)
    if command.poll():
        raise SystemExit("xlm train failed")
    kill_all(with_descendants(command))
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.cases:
            text = arguments.corpus.resolve()
            if name == "languages":
                text = write_many_languages(text, Path(folder, "many"))
            job = Path(folder, "job.yaml")
            job.write_text(json.dumps({"name": name, "data": {"text": str(text)}}))
            overrides = [XLM_R, *CASES[name]]
            foretold = api.plan(job, overrides).cpu_memory_bytes
            taken = peak_bytes(job, overrides, SECONDS_OF_BATCH if name == "batch" else math.inf)
            print(f"{name}: {foretold / 2**30:.2f} GiB foretold, {taken / 2**30:.2f} taken: {foretold / taken:.2f}×")


if __name__ == "__main__":
    main()
