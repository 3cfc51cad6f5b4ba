"""Every command on a small and a large input: `python -m benchmarks.commands CORPUS SIB200 TATOEBA`.

The small input is three of the demo's languages with a tiny model, and the large one is CORPUS at 4 × 256. A command
and a peer are timed in a new process. A function is timed in this one, which has loaded the libraries.
"""

import argparse
import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.commands.clock import function, process
from benchmarks.commands.peers import LENGTH, ROWS, STEPS
from benchmarks.prepare import write_text
from xlm_platform import api
from xlm_platform.demo.job import write_demo
from xlm_platform.runtime.local_cluster import local_cluster

TEXT, RUN = "Habari ya <mask>.", "runs/job"
SEARCH = ["search.space={data.alpha: [0.3, 0.7]}", "evaluate.max_examples=5"]
CLM = ["name=clm", "recipe=xlm", "train.objectives={clm: 1}", f"vocab.from={RUN}", "train.batch_size=2"]
ADAPT = [f"model.from={RUN}", "vocab.trim=true", "data.languages=[sw]", "evaluate.max_examples=20"]
COLUMNS = ("command", "Python", "submitted", "peer")

xlm, peer = partial(process, "xlm_platform"), partial(process, "benchmarks.commands.peers")


def write_inputs(size: str, task: Path, examples: int) -> None:
    train = {"steps": STEPS, "batch_size": ROWS, "seq_len": LENGTH, "log_every": 1, "valid_tokens": 512}
    Path("job.yaml").write_text(json.dumps({"data": {"text": "text"}, "model": {"size": size}, "train": train}))
    data = {"data": str(task), "languages": ["eng_Latn", "swh_Latn"], "max_train": examples, "max_test": examples}
    Path("task.yaml").write_text(json.dumps({"model": {"from": RUN}, "task": data, "train": {"epochs": 1}}))
    Path("lines.txt").write_text("\n".join(f"{number} {TEXT}" for number in range(5 * examples)))


def commands(measures: dict[str, tuple[Path, str]], examples: int) -> Iterator[tuple[str, list[float]]]:
    yield "`--help`", xlm("--help")
    yield "a wrong setting", xlm("train", "job.yaml", "train.stepz=1", status=2)
    yield "`init`", xlm("init", "-o", "a.yaml")
    yield "`prepare`", xlm("prepare", "job.yaml")
    yield "`prepare` again", xlm("prepare", "job.yaml")
    yield "`plan`", xlm("plan", "job.yaml")
    yield "`train`", xlm("train", "job.yaml")
    yield "`train`, two workers", xlm("train", "job.yaml", "name=two", "cluster.workers=2")
    yield "`tune`", xlm("tune", "job.yaml", "name=search", *SEARCH)
    yield "`finetune`", xlm("finetune", "task.yaml")
    for name, (data, code) in measures.items():
        yield f"`evaluate {name}`", xlm("evaluate", RUN, name, data, "--languages", code, "--max-examples", examples)
    yield "`adapt`", xlm("adapt", "job.yaml", "trimmed", *ADAPT)
    yield "`export`", xlm("export", RUN, "model")
    yield "`fill-mask`", xlm("fill-mask", RUN, TEXT)
    yield "`embed`", xlm("embed", RUN, "--file", "lines.txt")
    xlm("train", "job.yaml", *CLM)
    yield "`generate`", xlm("generate", "runs/clm", "Habari", "--lang", "sw")
    yield "`clean`", xlm("clean", "runs")


def functions(measures: dict[str, tuple[Path, str]], examples: int) -> Iterator[tuple[str, list[float]]]:
    api.load_model(RUN)
    yield "`init`", function(api.init, output="b.yaml")
    yield "`prepare`", function(api.prepare, "job.yaml", ["storage=python"])
    yield "`prepare` again", function(api.prepare, "job.yaml")
    yield "`plan`", function(api.plan, "job.yaml")
    yield "`train`", function(api.train, "job.yaml", ["storage=python"])
    yield "`tune`", function(api.tune, "job.yaml", ["storage=python", "name=search", *SEARCH])
    yield "`finetune`", function(api.finetune, "task.yaml", ["storage=python"])
    for name, (data, code) in measures.items():
        yield f"`evaluate {name}`", function(api.evaluate, RUN, name, data, languages=[code], max_examples=examples)
    yield "`adapt`", function(api.adapt, "job.yaml", "python/trimmed", ["storage=python", *ADAPT])
    yield "`export`", function(api.export, RUN, "python/model")
    yield "`fill-mask`", function(lambda: api.load_model(RUN).fill_mask(TEXT))
    yield "`embed`", function(lambda: api.load_model(RUN).embed(Path("lines.txt").read_text().splitlines()))
    yield "`generate`", function(lambda: api.load_model("runs/clm").generate("Habari", lang="sw"))
    yield "`clean`", function(api.clean, "runs")


def submitted() -> Iterator[tuple[str, list[float]]]:
    """To a cluster that is up already, with one node."""
    shell, storage = dict(os.environ), f"storage={Path('shared').absolute()}"
    with local_cluster(Path("cluster"), nodes=1) as cluster:
        submit = partial(xlm, "submit", variables=shell | cluster.exports)
        yield "`prepare`", submit("prepare", "job.yaml", storage)
        yield "`prepare` again", submit("prepare", "job.yaml", storage)
        yield "`train`", submit("train", "job.yaml", storage)
        yield "`tune`", submit("tune", "job.yaml", storage, "name=search", *SEARCH)
        yield "`finetune`", submit("finetune", "task.yaml", storage)


def peers(task: Path, examples: int) -> Iterator[tuple[str, list[float]]]:
    yield "`prepare`", peer("prepare", "text", "model")
    yield "`train`", peer("on_ray", "train", "model")
    yield "the `Trainer` without Ray", peer("train", "model")
    yield "`tune`", peer("on_ray", "tune", "model")
    yield "`finetune`", peer("finetune", "model", task, examples)
    yield "`evaluate probe`", peer("probe", "model", task, examples)
    yield "`fill-mask`", peer("fill_mask", "model", TEXT)
    yield "`embed`", peer("embed", "model", "lines.txt")


def table(title: str, task: Path, tatoeba: Path, examples: int) -> None:
    measures = {"retrieval": (tatoeba, "deu"), "probe": (task, "swh_Latn"), "loss": (Path("text"), "sw")}
    timed = [commands(measures, examples), functions(measures, examples), submitted(), peers(task, examples)]
    columns = [dict(own) for own in timed]
    print(f"| {title} |", *(f"{name} |" for name in COLUMNS), f"\n|---|{'--:|' * len(COLUMNS)}")
    for row in dict.fromkeys(row for column in columns for row in column):
        print(f"| {row} |", *(f"{_cell(row, column.get(row))} |" for column in columns), flush=True)


def _cell(row: str, seconds: list[float] | None) -> str:
    if not seconds:
        return ""
    whole = f"{seconds[0]:.2f}" if seconds[0] < 1 else f"{seconds[0]:.1f}"
    return f"{whole} ({seconds[1]:.1f})" if seconds[1:] and "train" in row.lower() else whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpus", "task", "tatoeba"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--inputs", nargs="+", choices=["small", "large"], default=["small", "large"])
    arguments = parser.parse_args()
    for title in arguments.inputs:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            if title == "small":
                demo = write_demo(Path("demo")).parent / "corpus"
                others = {path.name for path in demo.iterdir()} - {"en.txt", "ru.txt", "sw.txt"}
                shutil.copytree(demo, "text", ignore=lambda *_, others=others: others)
            else:
                write_text(arguments.corpus, Path("text"), None)
            size, examples = ("tiny", 40) if title == "small" else ("mini", 700)
            write_inputs(size, arguments.task, examples)
            table(title, arguments.task, arguments.tatoeba, examples)


if __name__ == "__main__":
    main()
