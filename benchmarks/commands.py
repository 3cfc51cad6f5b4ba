"""Every command, and its Python function, on a small and a large input: `python -m benchmarks.commands CORPUS TASK`.

The small input is three of the demo's languages with a tiny model, and the large one is CORPUS at 4 × 256. TASK is
SIB-200's folder. A command is timed in a new process, and its function in this one, where the libraries are loaded.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xlm_platform import api

TEXT = "Habari ya <mask>."


def command(*arguments: object, until: str | None = None) -> float:
    """Seconds to its end, or to the first line of progress that starts with `until`."""
    start = time.perf_counter()
    words = [sys.executable, "-m", "xlm_platform", *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter(), line) for line in process.stderr or ()]
    if process.returncode and "train.stepz=1" not in arguments:
        raise SystemExit("".join(line for _, line in lines))
    reached = [moment for moment, line in lines if until and line.startswith(until)]
    return (reached[0] if until else time.perf_counter()) - start


def function(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def timings(settings: dict[str, Any], task: Path, examples: int) -> dict[str, tuple[float, float | None]]:
    train = {"steps": 3, "batch_size": 32, "seq_len": 128, "log_every": 1, "valid_tokens": 512}
    Path("job.yaml").write_text(json.dumps(settings | {"train": train}))
    data = {"data": str(task), "languages": ["eng_Latn", "swh_Latn"], "max_train": examples, "max_test": examples}
    Path("task.yaml").write_text(json.dumps({"model": {"from": "runs/job"}, "task": data, "train": {"epochs": 1}}))
    Path("lines.txt").write_text("\n".join(lines := [f"{number} {TEXT}" for number in range(5 * examples)]))
    run, space = "runs/job", "search.space={data.alpha: [0.3, 0.7]}"
    probe = ["--languages", "swh_Latn", "--max-examples", examples]
    return {
        "`--help`": (command("--help"), None),
        "a wrong setting": (command("train", "job.yaml", "train.stepz=1"), None),
        "`prepare`": (command("prepare", "job.yaml"), None),
        "`prepare` again": (command("prepare", "job.yaml"), function(lambda: api.prepare("job.yaml"))),
        "`plan`": (command("plan", "job.yaml"), function(lambda: api.plan("job.yaml"))),
        "`train`, to its first step": (command("train", "job.yaml", until="step 1/"), None),
        "`train`, 3 steps": (
            command("train", "job.yaml", "name=a"),
            function(lambda: api.train("job.yaml", ["name=b"])),
        ),
        "`export`": (command("export", run, "a"), function(lambda: api.export(run, "b"))),
        "`fill-mask`": (command("fill-mask", run, TEXT), function(lambda: api.load_model(run).fill_mask(TEXT))),
        "`embed`": (command("embed", run, "--file", "lines.txt"), function(lambda: api.load_model(run).embed(lines))),
        "`evaluate probe`": (
            command("evaluate", run, "probe", task, *probe),
            function(lambda: api.evaluate(run, "probe", task, languages=["swh_Latn"], max_examples=examples)),
        ),
        "`finetune`": (command("finetune", "task.yaml"), function(lambda: api.finetune("task.yaml", ["name=c"]))),
        "`tune`, 2 trials": (
            command("tune", "job.yaml", "name=d", space, "evaluate.max_examples=5"),
            function(lambda: api.tune("job.yaml", ["name=e", space, "evaluate.max_examples=5"])),
        ),
        "`clean`": (command("clean", "runs"), function(lambda: api.clean("runs"))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("task", type=Path)
    arguments = parser.parse_args()
    small = {"data": {"text": "demo://", "languages": ["en", "ru", "sw"]}, "model": {"size": "tiny"}}
    large = {"data": {"text": str(arguments.corpus.absolute())}, "model": {"size": "mini"}}
    results, task = [], arguments.task.absolute()
    for settings, examples in [(small, 40), (large, 700)]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            results.append(timings(settings, task, examples))
    print("| seconds | small: command | Python | large: command | Python |\n|---|--:|--:|--:|--:|")
    for name in results[0]:
        print(f"| {name} |", *(" |" if one is None else f"{one:.1f} |" for own in results for one in own[name]))


if __name__ == "__main__":
    main()
