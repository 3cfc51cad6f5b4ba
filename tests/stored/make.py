"""Writes what a release stores, for later releases to open: `python -m tests.stored.make FOLDER format-N.tar.xz`.

Run it once, at the commit that releases a format. It uses only the documented functions.
"""

import json
import random
import shutil
import sys
import tarfile
from contextlib import chdir
from pathlib import Path

from xlm_platform import api

TEXT = "aba keb <mask> dak"
COMMON = {
    "data": {"text": "corpus"},
    "vocab": {"size": 60},
    "model": {"layers": 1, "width": 8, "heads": 2},
    "train": {"steps": 4, "batch_size": 4, "seq_len": 48, "log_every": 1, "checkpoint_every": 2},
}
JOBS = {
    "xlm-r": COMMON,
    "modern": COMMON | {"recipe": "modern", "train": COMMON["train"] | {"sharded": True}, "cluster": {"workers": 2}},
    "xlm": COMMON | {"recipe": "xlm", "data": {"text": "corpus", "parallel": "bitext"}},
    "search": COMMON | {"search": {"space": {"data.alpha": [0.3, 0.7]}}, "evaluate": {"max_examples": 5}},
    "task-search": COMMON | {"search": {"space": {"data.alpha": [0.3]}, "score": "task", "task": "task.yaml"}},
    "task": {"model": {"from": "runs/xlm-r"}, "task": {"data": "task"}, "train": {"epochs": 1, "batch_size": 4}},
}


def write_inputs():
    rng = random.Random(0)

    def lines(count, letters):
        return [" ".join("".join(rng.choices(letters, k=3)) for _ in range(rng.randint(3, 6))) for _ in range(count)]

    files = {"corpus/en.txt": lines(200, "abdek"), "corpus/sw.txt": lines(80, "abiou")}
    files |= {"bitext/c.en-sw.en": lines(60, "abdek"), "bitext/c.en-sw.sw": lines(60, "abiou")}
    for split in ("train", "dev", "test"):
        files[f"task/{split}.tsv"] = ["text\tlabel", *(f"{line}\t{line[0] < 'c'}" for line in lines(12, "abdek"))]
    for name, own in (files | {f"{name}.yaml": [json.dumps(job)] for name, job in JOBS.items()}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("\n".join(own) + "\n")


def main(folder, archive):
    folder.mkdir(parents=True)
    with chdir(folder):
        write_inputs()
        expected = {}
        for name in ("xlm-r", "modern", "xlm"):
            trained = api.train(f"{name}.yaml")
            guesses = api.load_model(trained.run).fill_mask(TEXT, lang="en")[0]
            expected[name] = {"loss": trained.valid["sw"].loss, "guesses": {g.token: g.probability for g in guesses}}
        for name in ("search", "task-search"):
            expected[name] = [trial.score for trial in api.tune(f"{name}.yaml").trials]
        expected["task"] = api.finetune("task.yaml").languages
        Path("expected.json").write_text(json.dumps(expected))
        for made_again in ("logs", "mlflow-artifacts"):
            shutil.rmtree(f"runs/{made_again}")
        for made_again in ("mlflow.db", "search/report.html", "task-search/report.html"):
            Path("runs", made_again).unlink()
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(folder, ".")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
