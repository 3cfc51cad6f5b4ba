"""The embedded Ray: a hang-up, a proxy, and a start that fails."""

import subprocess
import sys

import psutil
import pytest

from xlm_models.errors import UserError
from xlm_platform.runtime.processes import is_alive
from xlm_platform.runtime.session import Runtime
from xlm_platform.storage.location import Location

HANGS_UP = """
import os, signal, sys
from tests.servers import serving
from xlm_platform.runtime.session import Runtime
from xlm_platform.storage.location import Location
from werkzeug import Response

heard = []
signal.signal(signal.SIGHUP, lambda *_: heard.append("hang-up"))
with serving(Response("direct")) as address, Runtime(Location.of(sys.argv[1])) as runtime:
    runtime.start()
    import ray

    @ray.remote(num_cpus=0)
    class Worker:
        def fetch(self):
            import requests

            return os.getpid(), requests.get(f"http://{address}").text

    worker = Worker.remote()
    pid, _ = ray.get(worker.fetch.remote())
    os.killpg(0, signal.SIGHUP)
    signal.signal(signal.SIGTERM, lambda *_: None)  # Ray has set its own handler.
    os.killpg(0, signal.SIGTERM)
    os.kill(pid, signal.SIGHUP)  # Ray may give a worker a group of its own.
    heard.append(ray.get(worker.fetch.remote(), timeout=60)[1])
    heard.append(ray.get(Worker.remote().fetch.remote(), timeout=60)[1])
print(*heard)
"""


def test_workers_outlive_a_hang_up_and_reach_loopback_without_the_proxy(tmp_path, proxy, request):
    command = [sys.executable, "-c", HANGS_UP, str(tmp_path)]
    done = subprocess.run(
        command, cwd=request.config.rootpath, start_new_session=True, capture_output=True, text=True, timeout=300
    )
    assert done.stdout.split() == ["hang-up", "direct", "direct"], done.stderr
    assert proxy == []


def test_a_start_that_times_out_says_so_and_leaves_no_process(tmp_path, monkeypatch):
    from ray._private import services

    def time_out(*_):
        started.extend(set(psutil.Process().children(recursive=True)) - older)
        raise Exception("The current node timed out during startup.")

    started = []
    older = set(psutil.Process().children(recursive=True))
    monkeypatch.setattr(services, "get_node", time_out)
    with (
        pytest.raises(UserError, match="Ray did not start: The current node timed out"),
        Runtime(Location.of(tmp_path)) as runtime,
    ):
        runtime.start()
    assert len(started) >= 3
    assert not any(map(is_alive, started))
