"""Submitted jobs on a head and two nodes, with S3 and an MLflow server."""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from mlflow import MlflowClient
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import DrainNodeReason

from tests.on_ray.helpers import free_port, wait_for
from tests.train.helpers import launch, losses
from xlm_platform import api
from xlm_platform.models.checkpoint import Checkpoints
from xlm_platform.models.run_record import RunRecord
from xlm_platform.runtime.local_cluster import local_cluster, processes_of
from xlm_platform.runtime.processes import kill_all
from xlm_platform.storage.location import Location

QUICK_TO_NOTICE = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, s3):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUICK_TO_NOTICE.items():
            patch.setenv(name, value)
        with local_cluster(tmp_path_factory.mktemp("cluster"), 2, free_port(), free_port()) as cluster:
            yield cluster


def xlm(cluster, *arguments, status=0, **variables):
    shell = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | cluster.exports
    command = [sys.executable, "-m", "xlm_platform", *arguments]
    done = subprocess.run(
        command, env=shell | variables, cwd=cluster.folder, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == status, done.stderr
    return done


def kill_a_worker():
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "RayTrainWorker" in " ".join(child.cmdline()):
                return child.kill()
    raise AssertionError("no worker")


def kill_a_node(cluster):
    processes = processes_of(node := next(iter(cluster.worker_nodes)))
    cluster.remove_node(node, allow_graceful=False)
    kill_all(processes)


def test_a_submitted_run_outlives_every_fault_on_the_same_batches(nodes, s3, small_job):
    settings = ["model.dropout=0", "train={steps: 100000, log_every: 10, checkpoint_every: 50, valid_every: 50000}"]
    job = small_job(
        "drill", *settings, f"storage={s3('drill')}", "cluster.workers={min: 1, max: 2}", "data.text=demo://"
    )
    (nodes.folder / "job.yaml").write_text(job.model_dump_json(exclude_unset=True))
    job_id = json.loads(xlm(nodes, "submit", "train", "job.yaml", "--detach", "--json").stdout)["job_id"]
    jobs, folder = api.jobs(nodes.exports["RAY_API_SERVER_ADDRESS"]), Location.of(job.storage) / "drill"

    def launches():
        assert jobs.get(job_id).exit_code is None, jobs.logs(job_id)
        return re.findall(r"^(?:Training|Resuming at step ([\d,]+)):.* on (\d) × cpu", jobs.logs(job_id), re.MULTILINE)

    def saved():
        return max((one.record.step for one in Checkpoints.of(folder).listed()), default=0)

    def goes_on(number, workers):
        wait_for(lambda: len(launches()) >= number and launches()[-1][1] == str(workers), 300, 1)
        before = saved()
        wait_for(lambda: saved() > before, pause=0.5)
        return len(launches())

    number = goes_on(1, 2)
    nodes.mlflow.close()
    kill_a_worker()
    number = goes_on(number + 1, 2)
    wait_for((folder / "outbox").children, pause=0.5)
    nodes.start_mlflow()
    kill_a_node(nodes.ray)
    number = goes_on(number + 1, 1)
    added = nodes.add_node()
    number = goes_on(number + 1, 2)
    preempted, deadline = DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION, int(1000 * (time.time() + 300))
    GcsClient(nodes.ray.address).drain_node(added.node_id, preempted, "spot", deadline)
    goes_on(number + 1, 1)
    assert xlm(nodes, "jobs", "stop", job_id).stdout.split() == [job_id, "stopped"]

    log = xlm(nodes, "jobs", "logs", job_id).stdout
    assert all(words in log for words in ["MLflow is away", "room for more", "node is leaving", "Stopped."]), log
    assert "View run" not in log  # MLflow would print that among the results.
    client, record = MlflowClient(nodes.exports["MLFLOW_TRACKING_URI"]), (folder / "run.json").read_record(RunRecord)
    history = sorted((one.step, one.value) for one in client.get_metric_history(record.mlflow_run_id, "train/loss"))
    steps = [step for step, _ in history]
    assert (len(set(steps)), steps[-1]) == (len(steps), saved())
    assert set(range(10, saved(), 10)) <= set(steps)
    assert client.get_run(record.mlflow_run_id).info.status == "KILLED"

    calls = itertools.count(1)
    calm = losses(
        launch(small_job("calm", *settings, "train.log_every=1"), interrupted=lambda: next(calls) == steps[-1])[1]
    )
    expected = [statistics.fmean(calm[n] for n in range(a + 1, b + 1)) for a, b in itertools.pairwise([0, *steps])]
    assert [loss for _, loss in history] == pytest.approx(expected, rel=1e-5)


def test_submit_exits_with_the_jobs_status_and_needs_the_token(nodes, tmp_path):
    xlm(nodes, "init", "smoke", "-o", "smoke.yaml")
    failed = xlm(nodes, "submit", "prepare", "smoke.yaml", f"storage={tmp_path}", "data.text=/nowhere", status=2)
    assert "does not exist" in failed.stderr
    assert failed.stderr.startswith("Submitted ")
    listed = xlm(nodes, "jobs", "list", "--json").stdout
    assert [json.loads(listed)[-1][key] for key in ("job_id", "status")] == failed.stdout.split()
    assert (nodes.folder / "token").read_text() not in listed + failed.stderr
    (tmp_path / "token").write_text("wrong")
    assert "wants its token" in xlm(nodes, "jobs", "list", status=2, RAY_AUTH_TOKEN_PATH=str(tmp_path / "token")).stderr
