import contextlib
import csv
import json
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import mlflow
import pytest
import torch
from mlflow import MlflowClient, MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED

from tests.train.helpers import launch
from xlm_models.errors import UserError
from xlm_platform.launch.wire import Rank
from xlm_platform.settings.base import BaseJob
from xlm_platform.settings.load import load_job
from xlm_platform.storage.location import Location
from xlm_platform.tracking.database import follow_move, tracking_uri
from xlm_platform.tracking.tracker import MOST_CHARTED, Tracker
from xlm_platform.tracking.ui import serve_ui
from xlm_platform.train.events import Saved
from xlm_platform.train.mlflow_log import log_event
from xlm_platform.train.retention import Retention
from xlm_platform.train.worker.main import work


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    (storage := tmp_path_factory.mktemp("tracking") / "with space").mkdir()
    return BaseJob(storage=str(storage))


@pytest.fixture(scope="module")
def client(job):
    return MlflowClient(f"sqlite:///{job.storage}/mlflow.db")


def history(client, tracker, name):
    return [(metric.step, metric.value) for metric in client.get_metric_history(tracker.run_id, name)]


def refuse(*_, **__):
    raise MlflowException("away")


def forbid(*_, **__):
    raise MlflowException("forbidden", PERMISSION_DENIED)


def test_a_reopened_or_rolled_back_run_has_no_step_twice_and_keeps_its_parameters(job, client):
    with pytest.raises(KeyboardInterrupt), Tracker(job) as first:
        first.parameters({"steps": 2, "storage": "s3://key:secret@bucket"})
        for step, loss in [(1, 5), (2, 4), (1, 9), (2, 9)]:
            first.metrics(step, {"loss": loss})
        raise KeyboardInterrupt
    assert client.get_run(first.run_id).info.status == "KILLED"
    with Tracker(job, first.run_id) as second:
        second.parameters({"steps": 3})
        second.metrics(2, {"loss": 4})
        second.metrics(3, {"loss": 3})
    assert history(client, first, "loss") == [(1, 5), (2, 4), (3, 3)]
    assert client.get_run(first.run_id).data.params == {"steps": "2", "storage": "s3://bucket"}


def test_records_outlast_an_outage_and_the_command(job, client, monkeypatch):
    with Tracker(job) as first:
        first.metrics(1, {"loss": 5})
    with monkeypatch.context() as patch:
        for method in ("get_run", "update_run", "log_batch"):
            patch.setattr(MlflowClient, method, refuse)
        with Tracker(job, first.run_id) as second:
            second.metrics(2, {"loss": 4})
            second.flush()
            second.child("a", "trial").metrics(3, {"score": float("nan")})
    outbox = Location.of(job.storage) / job.name / "outbox"
    assert outbox.children()
    with Tracker(job, first.run_id) as third:
        third.metrics(3, {"loss": 3})
    assert history(client, first, "loss") == [(1, 5), (2, 4), (3, 3)]
    [child] = client.search_runs([client.get_run(first.run_id).info.experiment_id], "tags.trial = 'a'")
    assert (list(child.data.metrics), outbox.children()) == (["score"], [])


def test_an_outbox_file_that_a_release_wrote_is_sent(job, client, tmp_path, capsys):
    with Tracker(job) as first:
        pass
    calls = [
        ("start", "stored-a", ["first trial"]),
        ("start", "stored-b", ["second trial"]),
        ("end", "stored-a", ["FAILED", "it diverged"]),
        ("end_children", None, [{"stored-b": "FINISHED"}]),
        ("parameters", None, [{"steps": "2"}]),
        ("metrics", None, [2, 1000, {"loss": "4.0"}]),
        ("text", None, ["notes/a.txt", "a note"]),
        ("checkpoint", None, ["/runs/step-2", 2]),
        ("pruned", None, [[2]]),
    ]
    entries = [{"method": method, "child": child, "arguments": arguments} for method, child, arguments in calls]
    file = job.folder / "outbox" / "1.json"
    file.write(json.dumps({"version": 2, "run_id": first.run_id, "entries": entries}).encode())
    with Tracker(job, first.run_id):
        pass

    assert "MLflow" not in capsys.readouterr().err
    assert not file.exists()
    run = client.get_run(first.run_id)
    assert run.data.params == {"steps": "2"}
    assert history(client, first, "loss") == [(2, 4)]
    assert Path(client.download_artifacts(first.run_id, "notes/a.txt", tmp_path)).read_text() == "a note"
    children = client.search_runs([run.info.experiment_id], f"tags.mlflow.parentRunId = '{first.run_id}'")
    endings = {child.info.run_name: (child.info.status, child.data.tags.get("reason")) for child in children}
    assert endings == {"first trial": ("FAILED", "it diverged"), "second trial": ("FINISHED", None)}
    [model] = client.search_logged_models([run.info.experiment_id], f"source_run_id = '{first.run_id}'")
    assert (model.tags["uri"], model.tags["pruned"]) == ("/runs/step-2", "true")


def test_neither_a_slow_call_nor_a_refused_one_holds_anything_up(job, client):
    posted = threading.Event()
    with Tracker(job) as tracker:
        tracker.files("slow", lambda _: posted.wait(60) / 0)
        tracker.metrics(1, {"loss": 5})
        assert history(client, tracker, "loss") == []
        posted.set()
    assert history(client, tracker, "loss") == [(1, 5)]


def trained_with_retention(run, tracker, after_save=lambda step: None):
    """As `xlm train` records a run and prunes it. Returns the steps that are left."""
    with Retention(run, tracker, 0) as retention:
        for event in work(run, None, Rank(torch.device("cpu"))):
            log_event(tracker, run, event)
            if isinstance(event, Saved):
                retention.prune_after(event.step)
                retention.latest.result()
                tracker.flush()
                after_save(event.step)
    return [checkpoint.record.step for checkpoint in run.checkpoints.listed()]


KEEP_ONE = "train={keep_checkpoints: 1, checkpoint_every: 3, valid_every: 12}"


def test_a_pruned_checkpoint_is_marked_and_a_registered_one_stays(job, client, small_job, monkeypatch):
    def logged():
        found = client.search_logged_models([experiment], f"source_run_id = '{tracker.run_id}'")
        return {int(model.tags["step"]): model for model in found}

    def register(step):
        if step == 6:
            monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
            mlflow.register_model(logged()[6].model_uri, "keep-me")
        if step == 9:  # What MLflow said last still holds.
            monkeypatch.setattr(MlflowClient, "search_model_versions", forbid)

    with Tracker(job) as tracker:
        experiment = client.get_run(tracker.run_id).info.experiment_id
        assert trained_with_retention(launch(small_job("registered", KEEP_ONE))[0], tracker, register) == [6, 12]
    assert {step: model.tags["pruned"] for step, model in logged().items()} == {
        3: "true",
        6: "false",
        9: "true",
        12: "false",
    }


def test_during_an_outage_what_mlflow_never_saw_is_pruned_and_writes_that_fail_wait(
    job, client, small_job, monkeypatch
):
    def go_away(_):
        for method in ("log_batch", "search_model_versions"):
            patch.setattr(MlflowClient, method, refuse)

    with monkeypatch.context() as patch, Tracker(job) as tracker:
        assert trained_with_retention(launch(small_job("outage", KEEP_ONE))[0], tracker, go_away) == [3, 12]
    with Tracker(job, tracker.run_id):
        pass
    assert [step for step, _ in history(client, tracker, "train/loss")] == list(range(1, 13))


@pytest.mark.parametrize("answer", [forbid, refuse])
def test_a_registry_that_never_answers_does_not_stop_pruning(job, small_job, monkeypatch, answer):
    monkeypatch.setattr(MlflowClient, "search_model_versions", answer)
    monkeypatch.setattr(MlflowClient, "search_logged_models", forbid)  # As on a server of MLflow 2.
    with Tracker(job) as tracker:
        assert trained_with_retention(launch(small_job(answer.__name__, KEEP_ONE))[0], tracker) == [12]


def test_any_language_code_can_be_logged(job, client):
    codes = ["sr@latin", "sr_latin", "zh-Hans", "a/../b", "中文", "[red]"]
    with Tracker(job) as tracker:
        tracker.metrics_by_language(1, "validation", {"valid_loss": dict.fromkeys(codes, 1)})
    names = client.get_run(tracker.run_id).data.metrics
    assert len([name for name in names if name.startswith("valid_loss/")]) == len(codes)


def test_thousands_of_languages_get_a_bounded_number_of_charts_and_a_whole_table(job, client, tmp_path):
    losses = {f"l{number:04}": number / 8 for number in range(2000)}
    with Tracker(job) as tracker:
        tracker.parameters({"data.languages": " ".join(losses)})
        for step in (1, 2):
            tracker.metrics_by_language(step, "validation", {"valid_loss": losses}, wanted=["l0001"])
    data = client.get_run(tracker.run_id).data
    assert (len(data.metrics), data.metrics["valid_loss/l0001"]) == (MOST_CHARTED, 1 / 8)
    artifacts = Path(client.download_artifacts(tracker.run_id, "", tmp_path))
    rows = csv.DictReader((artifacts / "validation" / "step-000000002.csv").read_text("utf-8-sig").splitlines())
    assert {row["language"]: float(row["valid_loss"]) for row in rows} == losses
    assert "parameters/data.languages.txt" in data.params["data.languages"]
    assert (artifacts / "parameters" / "data.languages.txt").read_text().split() == list(losses)


def test_a_cut_database_holds_nothing_up_and_its_successor_gets_the_records(job, tmp_path, capsys):
    with Tracker(job) as first:
        whole = Path(job.storage, "mlflow.db").read_bytes()
    (tmp_path / "mlflow.db").write_bytes(whole[: len(whole) // 2])
    with Tracker(BaseJob(storage=str(tmp_path)), first.run_id) as second:
        second.metrics(1, {"loss": 5})
    assert "move it away" in capsys.readouterr().err
    (tmp_path / "mlflow.db").unlink()
    with Tracker(BaseJob(storage=str(tmp_path)), second.run_id) as third:
        pass
    assert history(MlflowClient(f"sqlite:///{tmp_path}/mlflow.db"), third, "loss") == [(1, 5)]


def test_the_ui_says_what_to_do_about_a_damaged_database(tmp_path):
    (tmp_path / "mlflow.db").write_bytes(b"not a database" * 100)
    with socket.create_server(("127.0.0.1", 0)) as ours:  # The port is taken, so no server is left running.
        port = ours.getsockname()[1]
        with pytest.raises(UserError, match=r"cannot open .*mlflow\.db.* restore it from a copy, or move it away"):
            serve_ui(BaseJob(storage=str(tmp_path)), port, print)


def test_a_relative_database_lands_beside_a_job_file_in_a_folder_of_any_name(tmp_path):
    folder = tmp_path / "why? 50%20"
    folder.mkdir()
    (folder / "job.yaml").write_text("data: {text: a}\ntracking: {uri: 'sqlite:///x.db'}")
    with Tracker(load_job(folder / "job.yaml")) as tracker:
        pass
    assert list(tmp_path.iterdir()) == [folder]
    with contextlib.closing(sqlite3.connect(folder / "x.db")) as database:
        assert database.execute("SELECT run_uuid FROM runs").fetchall() == [(tracker.run_id,)]


def test_two_first_commands_make_one_database_inside_a_storage_of_any_name(tmp_path):
    (storage := tmp_path / "why? 50%20 #1").mkdir()
    program = """
import sys
from xlm_platform.settings.base import BaseJob
from xlm_platform.tracking.tracker import Tracker
with Tracker(BaseJob(storage=sys.argv[1], name=sys.argv[2])) as tracker:
    tracker.json("notes", "name.json", sys.argv[2])
"""
    commands = [subprocess.Popen([sys.executable, "-c", program, storage, name], cwd=tmp_path) for name in "ab"]
    while not (storage / "mlflow.db").exists() and any(command.poll() is None for command in commands):
        time.sleep(0.01)
    with contextlib.closing(sqlite3.connect(storage / "mlflow.db")) as database:  # It is whole once it is there.
        assert database.execute("SELECT count(*) FROM logged_models").fetchone() == (0,)
    assert [command.wait() for command in commands] == [0, 0]
    assert list(tmp_path.iterdir()) == [storage]
    assert sorted(file.read_text() for file in storage.glob("mlflow-artifacts/*/*/notes/name.json")) == ['"a"', '"b"']


def test_a_deleted_run_gives_way_to_a_new_one(job, client):
    with Tracker(job) as first:
        pass
    client.delete_run(first.run_id)
    for gone in (first.run_id, "0" * 32):
        with Tracker(job, gone) as tracker:
            assert tracker.run_id != gone


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_artifacts_follow_a_storage_that_is_moved_or_copied(job, tmp_path, relocate):
    def logged(storage, name, run_id=None, **tracking):
        with Tracker(BaseJob(storage=str(storage), tracking={"experiment": "moving"} | tracking), run_id) as tracker:
            tracker.json("notes", name, name)
            tracker.checkpoint(f"{storage}/run/{name}", len(name))
        return tracker.run_id

    old, new, guest = tmp_path / "o_d", tmp_path / "new", tmp_path / "guest"
    old.mkdir()
    with Tracker(job):
        shutil.copy(f"{job.storage}/mlflow.db", old)  # Making one takes seconds.
    first = logged(old, "a")
    visitor = logged(guest, "v", uri=f"sqlite:///{old}/mlflow.db", experiment="other")
    (old / "run").mkdir(exist_ok=True)
    relocate(old, new)
    left = sorted(old.rglob("*"))
    assert logged(new, "bb", first) == first
    second, client = logged(new, "c"), MlflowClient(f"sqlite:///{new}/mlflow.db")
    assert sorted(old.rglob("*")) == left
    assert [[file.path for file in client.list_artifacts(run, "notes")] for run in (first, second, visitor)] == [
        ["notes/a", "notes/bb"],
        ["notes/c"],
        ["notes/v"],
    ]
    with contextlib.chdir(tmp_path):
        follow_move("sqlite:///new/mlflow.db")
    models = client.search_logged_models([client.get_run(first).info.experiment_id])
    assert sorted(model.tags["uri"] for model in models) == [f"{new}/run/{name}" for name in ("a", "bb", "c")]


def test_remote_storage_needs_a_tracking_uri(s3):
    with pytest.raises(UserError, match=r"Set tracking\.uri"):
        tracking_uri(BaseJob(storage=s3("runs")))


def test_a_deleted_experiment_is_named(job, client):
    client.delete_experiment(client.create_experiment("gone"))
    with pytest.raises(UserError, match="experiment gone was deleted"):
        Tracker(BaseJob(storage=job.storage, tracking={"experiment": "gone"}))
