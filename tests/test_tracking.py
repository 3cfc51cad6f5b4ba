import contextlib
import shutil
import threading

import mlflow
import pytest
import torch
from mlflow import MlflowClient, MlflowException

from tests.train.helpers import launch
from xlm_models.errors import UserError
from xlm_platform.settings.common import BaseJob
from xlm_platform.storage import Location
from xlm_platform.tracking.store import follow_move, tracking_uri
from xlm_platform.tracking.tracker import Tracker
from xlm_platform.train.events import Saved, Score
from xlm_platform.train.logbook import log_event, validation_metrics
from xlm_platform.train.worker import work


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


def test_neither_a_slow_call_nor_a_refused_one_holds_anything_up(job, client):
    posted = threading.Event()
    with Tracker(job) as tracker:
        tracker.files("slow", lambda _: posted.wait(60) / 0)
        tracker.metrics(1, {"loss": 5})
        assert history(client, tracker, "loss") == []
        posted.set()
    assert history(client, tracker, "loss") == [(1, 5)]


def test_a_pruned_checkpoint_is_marked_and_a_registered_one_stays(job, client, small_job, monkeypatch):
    def logged():
        found = client.search_logged_models([experiment], f"source_run_id = '{tracker.run_id}'")
        return {int(model.tags["step"]): model for model in found}

    run, _ = launch(small_job("registered", "train={keep_checkpoints: 1, checkpoint_every: 3, valid_every: 12}"))
    with Tracker(job) as tracker:
        experiment = client.get_run(tracker.run_id).info.experiment_id
        for event in work(run, None, torch.device("cpu")):
            log_event(tracker, run, event)
            if event == Saved(6, run.checkpoints.folder(6).name):
                tracker.flush()
                monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
                mlflow.register_model(logged()[6].model_uri, "keep-me")
    assert [checkpoint.record.step for checkpoint in run.checkpoints.listed()] == [6, 12]
    assert {step: one.tags["pruned"] for step, one in logged().items()} == {
        3: "true",
        6: "false",
        9: "true",
        12: "false",
    }


def test_during_an_outage_what_mlflow_never_saw_is_pruned_and_writes_that_fail_wait(
    job, client, small_job, monkeypatch
):
    run, _ = launch(small_job("outage", "train={keep_checkpoints: 1, checkpoint_every: 3, valid_every: 12}"))
    with monkeypatch.context() as patch, Tracker(job) as tracker:
        for event in work(run, None, torch.device("cpu")):
            log_event(tracker, run, event)
            if event == Saved(3, run.checkpoints.folder(3).name):
                tracker.flush()
                patch.setattr(MlflowClient, "log_batch", refuse)
                tracker.metrics(3, {"first": 0})
    assert [checkpoint.record.step for checkpoint in run.checkpoints.listed()] == [3, 12]
    with Tracker(job, tracker.run_id):
        pass
    assert [step for step, _ in history(client, tracker, "train/loss")] == list(range(1, 13))


def test_any_language_code_can_be_logged(job, client):
    codes = ["sr@latin", "sr_latin", "zh-Hans", "a/../b", "中文", "[red]"]
    with Tracker(job) as tracker:
        tracker.metrics(1, validation_metrics({"mlm": dict.fromkeys(codes, Score(1, 0, 2, 9))}, {}))
    names = client.get_run(tracker.run_id).data.metrics
    assert len([name for name in names if name.startswith("valid_loss/")]) == len(codes)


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
