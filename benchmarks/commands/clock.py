"""Time a process, a function or a submitted job."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

FIRST_STEP = "step 1/"
_ROOT = str(Path(__file__).parents[2])


def process(module: str, *arguments: object, status: int = 0, variables: Mapping[str, str] = os.environ) -> list[float]:
    """Seconds to its end, and then to its first step if it has one."""
    start, words = time.perf_counter(), [sys.executable, "-m", module, *map(str, arguments)]
    path = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), _ROOT]))
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(words, env={**variables, "PYTHONPATH": path}, **output) as running:
        lines = [(time.perf_counter() - start, line) for line in running.stdout or ()]
    print(*words[2:], f"{time.perf_counter() - start:.1f} s", file=sys.__stderr__)
    if running.returncode != status:
        raise SystemExit("".join(line for _, line in lines))
    return [time.perf_counter() - start, *[moment for moment, line in lines if FIRST_STEP in line][:1]]


def function(call: Callable[..., object], *arguments: object, **options: object) -> list[float]:
    start = time.perf_counter()
    call(*arguments, **options)
    return [time.perf_counter() - start]
