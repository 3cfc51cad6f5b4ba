"""Held-out loss against wall-clock time: `python -m benchmarks.time_to_loss tune|widths|confirm CORPUS`.

Results are kept under --storage, and a trial that is there is not run again. Use a new folder after changing code.
"""

import argparse
from pathlib import Path

from benchmarks.time_to_loss import studies
from benchmarks.time_to_loss.bench import Bench
from xlm_platform import api

TUNED_ON = ["en", "ru", "zh", "hi", "ar", "th", "sw", "tr", "fi", "el"]
CONFIRMED_ON = ["de", "fr", "es", "bg", "eu", "uk", "ja", "te", "vi", "pl"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["tune", "widths", "confirm"])
    parser.add_argument("corpus", help="a folder of <language>.txt files")
    parser.add_argument("--languages", nargs="+")
    parser.add_argument("--seconds", type=float, help="for each contender; default 45, or 600 to confirm")
    parser.add_argument("--storage", default="runs")
    parser.add_argument("--processes", type=int, default=2, help="trials at once")
    parser.add_argument("--threads", type=int, default=1, help="for each trial")
    parser.add_argument("--plot", type=Path, default=Path("time-to-loss.png"))
    arguments = parser.parse_args()
    confirming = arguments.study == "confirm"
    job = {
        "storage": arguments.storage,
        "data": {
            "text": arguments.corpus,
            "languages": arguments.languages or (CONFIRMED_ON if confirming else TUNED_ON),
        },
        "vocab": {"size": 16_000},
        "model": {"size": "tiny"},
        "train": {"batch_size": 32, "seq_len": 128, "valid_tokens": 6000},
    }
    bench = Bench(api.load_job(job), arguments.processes, arguments.threads)
    if confirming:
        studies.confirm(bench, arguments.seconds or 600, arguments.plot)
    else:
        getattr(studies, arguments.study)(bench, arguments.seconds or 45)


if __name__ == "__main__":
    main()
