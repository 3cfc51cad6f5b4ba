"""Stopping, a full disk, sharding, and two commands on one run; all without Ray."""

import errno
import itertools
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from tests.train.helpers import after, final_weights, finished, launch, losses
from tests.xlm_models.helpers import on_ranks
from xlm_models.errors import UserError
from xlm_models.model import LanguageModel
from xlm_models.sharding import Share
from xlm_models.step import Step
from xlm_platform import api
from xlm_platform.launch.wire import Rank
from xlm_platform.models.checkpoint import MODEL, OPTIMIZER, Checkpoints
from xlm_platform.models.tensors import read_tensors
from xlm_platform.storage import lease, location
from xlm_platform.storage.lease import Beat, hold_lease
from xlm_platform.storage.location import Location
from xlm_platform.train.events import Measured, Progress, Saved
from xlm_platform.train.worker import main, throughput
from xlm_platform.train.worker.main import work


def test_an_interrupted_run_saves_and_loses_no_step(small_job):
    whole, _ = finished(small_job("uninterrupted"))
    _, events = launch(job := small_job("interrupted"), interrupted=after(6))
    assert [event.step for event in events if isinstance(event, Saved)] == [4, 6]
    run, events = finished(job)
    assert list(losses(events)) == list(range(7, 13))
    assert_close(final_weights(run.checkpoints), final_weights(whole.checkpoints), atol=0, rtol=0)


def test_a_stop_on_a_skipped_step_saves_after_the_next_clean_one(small_job, monkeypatch):
    calls, forward = itertools.count(1), LanguageModel.forward
    monkeypatch.setattr(LanguageModel, "forward", lambda *call: forward(*call) * (torch.nan if next(calls) == 6 else 1))
    _, events = launch(small_job("skipped-stop"), interrupted=after(6))
    assert [event.step for event in events if isinstance(event, Saved)] == [4, 7]


def test_a_save_outlasts_storage_that_is_away(small_job, monkeypatch):
    def fsync(_):
        if next(calls) == 2:
            raise OSError(errno.ESTALE, "Stale file handle")

    (run, events), calls = launch(small_job("stale", "train.steps=4")), itertools.count()
    monkeypatch.setattr(location.os, "fsync", fsync)
    assert [event.step for event in events if isinstance(event, Saved)] == [4]
    assert run.checkpoints.listed()[0].verified()


def test_training_goes_on_while_a_checkpoint_is_written(small_job, monkeypatch):
    expected = finished(small_job("uninterrupted"))[0].checkpoints.listed()[0].record.files
    trained_on, write_files = threading.Event(), Checkpoints.write_files
    monkeypatch.setattr(Checkpoints, "write_files", lambda *call: trained_on.wait(60) and write_files(*call))
    run, events = launch(small_job("slow-disk"))
    for event in events:
        if isinstance(event, Progress) and event.step == 7:
            assert not run.checkpoints.any()
            trained_on.set()
    assert run.checkpoints.listed()[0].record.files == expected


def test_a_full_disk_leaves_the_last_checkpoint_whole(small_job, monkeypatch):
    def fsync(_):
        if list(Path(run.checkpoints.folder(8).path).glob("optimizer*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    run, events = launch(job := small_job("full", "train.keep_checkpoints=1"))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(location.os, "fsync", fsync)
        list(events)
    assert not run.checkpoints.folder(8).children()
    assert list(losses(finished(job)[1])) == list(range(5, 13))


def test_the_shares_of_time_add_up_and_show_a_slow_stream(small_job, monkeypatch):
    """On the meter's clock, a batch takes three seconds to come, a step takes one, and nothing else takes any."""
    now = [0.0]
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    step = Step.__call__
    prefetch = main._prefetch

    def taking(seconds, result):
        now[0] += seconds
        return result

    monkeypatch.setattr(Step, "__call__", lambda *call: taking(1, step(*call)))
    monkeypatch.setattr(main, "_prefetch", lambda *call: (taking(3, batch) for batch in prefetch(*call)))
    _, events = launch(small_job("slow-data", "train.log_every=40"))
    progress = [event for event in events if isinstance(event, Progress)][-1]
    speed = progress.speed
    assert (speed["time/waiting_for_data"], speed["time/computing"]) == (0.75, 0.25)
    assert progress.tokens_per_second == 8 * 32 / 4
    assert sum(share for name, share in speed.items() if name.startswith("time/")) == pytest.approx(1)
    assert min(speed["device/tflops"], speed["device/peak_memory_gib"]) > 0
    assert len(speed) == 7


def train_each(rank, ranks, launches):
    results = []
    for job, steps in launches:
        events = list(launch(job, rank=rank, ranks=ranks, interrupted=after(steps))[1])
        results.append([losses(events), [event.measures for event in events if isinstance(event, Measured)]])
        torch.distributed.barrier()
    return results


@pytest.mark.parametrize(("recipe", "ranks"), [("xlm-r", 2), ("modern", 3)])
def test_fsdp_matches_ddp_and_its_checkpoints_load_on_any_number_of_workers(small_job, tmp_path, recipe, ranks):
    settings = [f"recipe={recipe}", "model.dropout=0", "train={batch_size: 7, micro_batch: 1}", "vocab.size=601"]
    ddp, fsdp, moved = (
        small_job(
            f"{name}-{recipe}",
            *settings,
            f"train.sharded={name != 'ddp'}",
            "evaluate={bits_per_byte: true, max_examples: 5}",
        )
        for name in ("ddp", "fsdp", "moved")
    )
    list(launch(moved, interrupted=after(3))[1])
    expected, first, second, middle = on_ranks(
        train_each, ranks, tmp_path, [(ddp, 0), (fsdp, 6), (fsdp, 0), (moved, 4)]
    )[0]
    run, events = finished(moved)
    assert first[0] | second[0] == pytest.approx(expected[0], rel=1e-5)
    assert second[1][-1]["bits_per_byte"] == pytest.approx(expected[1][-1]["bits_per_byte"], rel=1e-4)
    assert middle[0] | losses(events) == pytest.approx({n: loss for n, loss in expected[0].items() if n > 3}, rel=1e-5)

    plain, sharded = (launch(job)[0].checkpoints.listed()[-1] for job in (ddp, fsdp))
    assert (plain.record.shards, sharded.record.shards) == (1, ranks)
    assert_close(final_weights(run.checkpoints), read_tensors(plain, MODEL), atol=2e-4, rtol=0)
    for prefix in (MODEL, OPTIMIZER):
        assert_close(whole := read_tensors(sharded, prefix), read_tensors(plain, prefix), atol=2e-4, rtol=0)
        for share in (Share(rank, 5) for rank in range(5)):
            assert_close(read_tensors(sharded, prefix, share), {name: share.cut(own) for name, own in whole.items()})
    exported = api.load_model(api.export(sharded.folder.name, tmp_path / "hf"))
    assert_close(exported.model.state_dict(), read_tensors(sharded, MODEL))


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)
    return Location.of(tmp_path if request.param == "disk" else request.getfixturevalue("s3")(tmp_path.name))


def test_one_command_at_a_time_and_a_dead_one_gives_way(folder):
    with hold_lease(folder) as first:
        with pytest.raises(UserError, match="Another command is at work"), hold_lease(folder):
            pass
        first.check()
    first.beat(9)  # As a killed command leaves it.
    with hold_lease(folder) as second:
        assert (first.is_ours(), second.is_ours()) == (False, True)


def test_a_command_that_was_taken_for_dead_writes_and_prunes_nothing(small_job):
    run, _ = launch(small_job("overtaken"))
    with hold_lease(run.folder) as held:
        events = work(run := replace(run, lease=held), None, Rank(torch.device("cpu")))
        next(event for event in events if isinstance(event, Progress) and event.step == 4)
        (run.folder / "lease.json").write_record(Beat("another", 0))
        for attempt in (lambda: list(events), lambda: run.prune(4)):
            with pytest.raises(UserError, match="taken over"):
                attempt()
    assert not list(Path(run.checkpoints.root.path).glob("step-*"))
