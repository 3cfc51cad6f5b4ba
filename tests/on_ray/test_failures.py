"""What goes wrong in a worker under Ray Train is told once, with its cause, and is retried only if it may pass."""

import os
import shutil

import pytest
from mlflow import MlflowClient, MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED

from tests.train.helpers import finished
from xlm_platform import api
from xlm_platform.launch.failures import GaveUp, WorkerBug
from xlm_platform.models.checkpoint import Checkpoints
from xlm_platform.storage.location import Location
from xlm_platform.train import on_ray

pytestmark = pytest.mark.usefixtures("cluster")


def let_workers(monkeypatch, folder, fail):
    """The last rank calls `fail` after its first step. Each launch leaves a file in `folder`."""
    pretraining = on_ray.pretraining

    def failing(*arguments):
        work = pretraining(*arguments)

        def failing_work(rank):
            for event in work(rank):
                yield event
                if rank.index == rank.count - 1 and hasattr(event, "loss"):
                    (folder / str(os.getpid())).touch()
                    fail()

        return failing_work

    monkeypatch.setattr(on_ray, "pretraining", failing)


def test_divergence_is_told_once_and_not_tried_again(small_job, capsys):
    with pytest.raises(api.UserError, match=r"^Training diverged: by step \d+ "):
        api.train(small_job("diverging", "train={lr: 1e30, clip_norm: 1e30, steps: 40}"))
    told = capsys.readouterr().err
    assert (told.count("Training: "), "lost" in told) == (1, False)


def test_a_bug_in_one_of_two_workers_comes_with_its_traceback_and_is_not_tried_again(small_job, tmp_path, monkeypatch):
    let_workers(monkeypatch, tmp_path, lambda: {}["no such key"])
    with pytest.raises(WorkerBug, match=r"(?s)Traceback.*test_failures\.py.*KeyError: 'no such key'"):
        api.train(small_job("buggy", "cluster.workers=2"))
    assert len(list(tmp_path.iterdir())) == 1


def test_workers_that_keep_dying_are_given_up_after_the_restarts(small_job, tmp_path, monkeypatch):
    let_workers(monkeypatch, tmp_path, lambda: os._exit(1))
    with pytest.raises(GaveUp, match=r"lost 2 times .* cluster\.restarts is 1"):
        api.train(small_job("dying", "cluster.restarts=1"))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_zeroed_shard_is_made_again_and_a_registry_that_refuses_does_not_stop_pruning(
    small_job, tmp_path, monkeypatch, capsys
):
    def forbid(*_):
        raise MlflowException("forbidden", PERMISSION_DENIED)

    expected = finished(calm := small_job("calm-shards"))[0].checkpoints.listed()[-1].record
    shutil.copytree(f"{calm.storage}/prepared", tmp_path / "prepared")
    for shard in tmp_path.glob("prepared/tokens/blocks-*"):
        shard.write_bytes(bytes(shard.stat().st_size))
    monkeypatch.setattr(MlflowClient, "search_model_versions", forbid)
    result = api.train(small_job("zeroed", f"storage={tmp_path}", "train.keep_checkpoints=1"))
    [kept] = Checkpoints.of(Location.of(result.run)).listed()
    assert kept.record.valid_loss == pytest.approx(expected.valid_loss, rel=1e-5)
    told = capsys.readouterr().err
    assert ("damaged or missing" in told, "lost" in told) == (True, False)


def test_a_search_makes_damaged_data_again_and_then_reports_without_its_text(small_job, django_corpus, tmp_path):
    (tmp_path / "text").mkdir()
    for code in ("en", "ru", "sw"):
        shutil.copy(django_corpus / f"{code}.txt", tmp_path / "text")
    places = [f"storage={tmp_path}/runs", f"data.text={tmp_path}/text"]
    job = small_job("search", *places, "search.space={data.alpha: [0.5]}", "evaluate.max_examples=5")
    api.prepare(job)
    for shard in tmp_path.glob("runs/prepared/tokens/blocks-*"):
        shard.write_bytes(bytes(shard.stat().st_size))
    [trial] = api.tune(job).trials
    assert (trial.status, trial.reason) == ("finished", None)
    shutil.rmtree(tmp_path / "text")
    assert api.tune(job).trials == [trial]
