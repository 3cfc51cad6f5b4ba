import pytest
from mlflow import MlflowException

from xlm_models.errors import UserError
from xlm_platform.storage import Location
from xlm_platform.tracking import Tracker, tracking_uri
from xlm_platform.train.events import Score
from xlm_platform.train.logbook import validation_metrics


@pytest.fixture(scope="module")
def open_run(tmp_path_factory):
    storage = Location.of(tmp_path_factory.mktemp("tracking") / "with space")
    storage.make_folder()
    return lambda run_id=None: Tracker(tracking_uri(storage, None), storage, "xlm", "run", run_id)


def history(tracker, name):
    return [(metric.step, metric.value) for metric in tracker.client.get_metric_history(tracker.run_id, name)]


def test_a_reopened_run_has_no_step_twice_and_keeps_its_parameters(open_run):
    with pytest.raises(KeyboardInterrupt), open_run() as first:
        first.parameters({"steps": 2, "storage": "s3://key:secret@bucket"})
        first.metrics(1, {"loss": 5})
        first.metrics(2, {"loss": 4})
        raise KeyboardInterrupt
    assert first.client.get_run(first.run_id).info.status == "KILLED"
    with open_run(first.run_id) as second:
        second.parameters({"steps": 3})
        second.metrics(2, {"loss": 4})
        second.metrics(3, {"loss": 3})
    assert history(first, "loss") == [(1, 5), (2, 4), (3, 3)]
    assert first.client.get_run(first.run_id).data.params == {"steps": "2", "storage": "s3://bucket"}


def test_records_that_fail_arrive_later_in_order(open_run, monkeypatch):
    def refuse(*_, **__):
        raise MlflowException("away")

    with open_run() as tracker:
        with monkeypatch.context() as patch:
            patch.setattr(tracker.client, "log_batch", refuse)
            tracker.metrics(1, {"loss": 5})
        tracker.metrics(2, {"loss": 4})
    assert history(tracker, "loss") == [(1, 5), (2, 4)]


def test_any_language_code_can_be_logged(open_run):
    codes = ["sr@latin", "sr_latin", "zh-Hans", "a/../b", "中文", "[red]"]
    with open_run() as tracker:
        tracker.metrics(1, validation_metrics({"mlm": dict.fromkeys(codes, Score(1, 0, 2, 9))}, {}))
    names = tracker.client.get_run(tracker.run_id).data.metrics
    assert len([name for name in names if name.startswith("valid_loss/")]) == len(codes)


def test_a_deleted_run_gives_way_to_a_new_one(open_run):
    with open_run() as first:
        pass
    first.client.delete_run(first.run_id)
    assert open_run(first.run_id).run_id != first.run_id != open_run("0" * 32).run_id


def test_remote_storage_needs_a_tracking_uri():
    with pytest.raises(UserError, match=r"Set tracking\.uri"):
        tracking_uri(Location(object(), "bucket", "s3://bucket"), None)


def test_a_deleted_experiment_is_named(tmp_path):
    settings = tracking_uri(Location.of(tmp_path), None), Location.of(tmp_path), "gone", "run", None
    with Tracker(*settings) as tracker:
        pass
    tracker.client.delete_experiment(tracker.experiment_id)
    with pytest.raises(UserError, match="experiment gone was deleted"):
        Tracker(*settings)
