"""Kill a run at random moments, and compare its last weights with an undisturbed run's: `python -m benchmarks.soak`.

Half of the kills aim at a checkpoint that is being written. They take the command with all its processes, or only
its worker, which the command must then replace by itself.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from xlm_platform import api
from xlm_platform.models.checkpoint import RECORD, Checkpoints
from xlm_platform.runtime.processes import kill_all
from xlm_platform.storage.location import Location

_STEPS_A_KILL = 45


class Victim:
    def __init__(self, job: Path, name: str, steps: int) -> None:
        settings = [
            f"name={name}",
            f"train.steps={steps}",
            "train.checkpoint_every=5",
            "recipe=xlm-r",
            "cluster.workers=1",
        ]
        self.command = [sys.executable, "-m", "xlm_platform", "train", str(job), *settings]
        self.root = job.parent / "runs" / name / "checkpoints"
        self.checkpoints = Checkpoints(Location.of(self.root))
        self.start()

    def start(self) -> None:
        self.process = psutil.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def saved(self) -> int:
        return max((int(record.parent.name[5:]) for record in self._glob(f"*/{RECORD}")), default=0)

    def is_saving(self) -> bool:
        return any(int(folder.name[5:]) > self.saved() for folder in self._glob("step-*"))

    def _glob(self, pattern: str) -> list[Path]:
        while True:
            with suppress(FileNotFoundError):  # It was pruned meanwhile.
                return list(self.root.glob(pattern))

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.process.poll() is not None:
                raise SystemExit(f"The run ended early, with status {self.process.returncode}.")
            time.sleep(0.002)

    def kill(self, everything: bool) -> None:
        family = self.process.children(recursive=True)
        workers = [one for one in family if "RayTrain" in "".join(one.as_dict(["cmdline"])["cmdline"] or ())]
        kill_all([*workers, self.process, *family] if everything else workers)

    def last_files(self) -> dict[str, str]:
        if self.process.wait():
            raise SystemExit("The run failed.")
        return self.checkpoints.listed()[-1].verified().record.files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, steps, cut_short = random.Random(arguments.seed), _STEPS_A_KILL * (arguments.kills + 1), 0
    with tempfile.TemporaryDirectory() as folder:
        job = api.init("smoke", Path(folder, "job.yaml"))
        expected, victim = Victim(job, "calm", steps).last_files(), Victim(job, "killed", steps)
        for number in range(1, arguments.kills + 1):
            before, everything = victim.saved(), rng.random() < 0.5
            victim.wait_until(lambda before=before: victim.saved() > before)
            time.sleep(rng.uniform(0, 0.4))
            if number % 2:
                victim.wait_until(victim.is_saving)
            victim.kill(everything)
            cut_short += (saving := victim.is_saving())
            whom, when = "everything" if everything else "the worker", "during a save " * saving
            print(f"{number}: killed {whom} {when}after step {victim.saved()}", flush=True)
            if everything:
                victim.start()
        same = victim.last_files() == expected
    print(f"{cut_short} kills cut a save short. Weights and optimizer are {'bit-identical' if same else 'DIFFERENT'}.")
    sys.exit(not same)


if __name__ == "__main__":
    main()
