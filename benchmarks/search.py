"""A search with ASHA against `xlm train` at each point of its grid: `python -m benchmarks.search CORPUS [--steps N]`.

The grid is the joint study's, at small scale. Both sides are whole commands on all cores, each from an empty storage,
with the same steps at each point. The `xlm train` runs share their storage, and so their prepared data.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from xlm_platform.search.plots import label
from xlm_platform.settings.templates import TEMPLATES


def timed(command: str, *settings: str) -> tuple[float, Any]:
    start, job = time.perf_counter(), str(TEMPLATES / "study-joint.yaml")
    arguments = [sys.executable, "-m", "xlm_platform", command, job, "search.scale=small", *settings, "--json"]
    result = json.loads(subprocess.run(arguments, check=True, stdout=subprocess.PIPE).stdout)
    return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--steps", type=int, default=750)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shared = [f"data.text={arguments.corpus.absolute()}", f"train.steps={arguments.steps}"]
        ours, searched = timed("tune", *shared, f"storage={folder}/search", "search.seeds=1")
        theirs, scores = 0.0, {}
        print("| point | `xlm train` | seconds | ASHA | seconds |\n|---|--:|--:|--:|--:|")
        for number, trial in enumerate(searched["trials"]):
            point = [f"{key}={value}" for key, value in trial["params"].items()]
            own = [f"name=point{number}", f"train.steps={trial['planned_steps']}", "evaluate.bits_per_byte=true"]
            seconds, trained = timed(
                "train", *shared, f"storage={folder}/each", *point, *own, "train.valid_every=100000"
            )
            bits, name = trained["measured"][-1]["measures"]["bits_per_byte"], label(trial["params"])
            theirs, scores[name] = theirs + seconds, sum(bits.values()) / len(bits)
            fate = f"{trial['score']:.4f}" if trial["status"] == "finished" else f"stopped at {trial['steps']}"
            print(f"| {name} | {scores[name]:.4f} | {seconds:.0f} | {fate} | {trial['seconds']:.0f} |", flush=True)
    chosen = label(searched["best"]["params"])
    print(f"\nASHA took {ours:.0f} s and the runs {theirs:.0f} s: {ours / theirs:.0%}.")
    print(f"It chose {chosen}, which is {scores[chosen] - min(scores.values()):.4f} behind the best of the grid.")


if __name__ == "__main__":
    main()
