"""The loop, checkpoints and resuming, without Ray."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.train.helpers import final_weights, finished, launch, losses
from xlm_models.errors import UserError
from xlm_models.model import LanguageModel
from xlm_platform.models import tensors
from xlm_platform.scores.validation import Score
from xlm_platform.storage.location import FORMAT_VERSION
from xlm_platform.train.events import Progress, Saved, Validated
from xlm_platform.train.worker import main
from xlm_platform.train.worker.loop import Diverged

RECIPES = ["xlm-r", "xlm", "modern"]


def steps_kept(run):
    return [checkpoint.record.step for checkpoint in run.checkpoints.listed()]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_ends_with_the_same_bits(small_job, recipe, monkeypatch):
    monkeypatch.setattr(tensors, "FILE_BYTES", 30_000)
    whole, expected = finished(small_job(f"whole-{recipe}", f"recipe={recipe}"))
    job = small_job(f"cut-{recipe}", f"recipe={recipe}")
    next(event for event in launch(job)[1] if getattr(event, "step", 0) == 7)
    run, events = finished(job)
    assert losses(events) == {step: loss for step, loss in losses(expected).items() if step > 4}
    assert run.checkpoints.listed()[-1].record.files == whole.checkpoints.listed()[-1].record.files


@pytest.mark.parametrize("harm", ["flip", "truncate", "delete", "record", "no record", "unfinished"])
def test_a_harmed_checkpoint_gives_way_to_the_one_before(small_job, harm):
    run, _ = finished(job := small_job(f"harmed-{harm}"))
    expected, folder = final_weights(run.checkpoints), Path(run.checkpoints.listed()[-1].folder.path)
    file = folder / (
        "checkpoint.json" if harm in ("record", "no record", "unfinished") else "optimizer-0000-000.safetensors"
    )
    content = file.read_bytes()
    file.unlink()
    if harm == "unfinished":  # As a kill leaves a save.
        (folder / "being-written").touch()
    weights = (folder / "model-0000-000.safetensors").read_bytes()
    if harm not in ("delete", "no record", "unfinished"):
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if harm == "flip" else content[:50])
    told = []
    assert list(losses(finished(job, told.append)[1])) == [9, 10, 11, 12]
    messages = {"unfinished": 0, "no record": 1}.get(harm, 2)  # That it is passed over, and that it is set aside.
    assert ["step-000000012" in message for message in told] == [True] * messages
    set_aside = [file.read_bytes() for file in folder.parent.glob("damaged-step-000000012-1/model*")]
    assert set_aside == ([] if harm == "unfinished" else [weights])
    assert_close(final_weights(run.checkpoints), expected, atol=0, rtol=0)


def test_a_run_whose_checkpoints_are_all_damaged_is_not_overwritten(small_job):
    run, _ = finished(job := small_job("ruined", "train.steps=4"))
    Path(run.checkpoints.listed()[0].folder.path, "model-0000-000.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
        launch(job)


def test_the_last_few_and_the_best_are_kept(small_job, monkeypatch):
    def scored(*values):
        script = iter(values)
        monkeypatch.setattr(main, "Validation", lambda *_: lambda *_: {"mlm": {"en": Score(next(script), 0, 0, 1)}})

    settings = ["train.valid_every=3", "train.checkpoint_every=2", "train.keep_checkpoints=2"]
    scored(5, 6, 4, 7)
    run, events = finished(small_job("kept", *settings))
    assert [event.step for event in events if isinstance(event, Saved)] == [2, 3, 4, 6, 8, 9, 10, 12]
    assert steps_kept(run) == [9, 10, 12]
    scored(4.5, 4.6)
    assert steps_kept(finished(small_job("kept", *settings, "train.steps=18"))[0]) == [9, 16, 18]


@pytest.mark.parametrize("recipe", ["xlm-r", "modern"])
def test_more_steps_go_on_with_a_new_warm_up(small_job, recipe):
    first, _ = finished(small_job(f"longer-{recipe}", f"recipe={recipe}"))
    run, events = finished(small_job(f"longer-{recipe}", f"recipe={recipe}", "train.steps=52", "train.micro_batch=2"))
    assert list(losses(events)) == list(range(13, 53))
    assert run.plan.phases[0] == first.plan.phases[0]
    rates = [run.plan.lr(step) for step in range(12, 52)]
    assert 0 < rates[0] < max(rates) > rates[-1] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.width=64", r"model\.width \(was 32, now 64\)"),
        ("model={width: null, heads: null, parameters: 50000}", r"model\.parameters"),
        ("data.alpha=0.5", r"data\.alpha"),
        ("train.seed=1", r"train\.seed"),
        ("data.languages=[en,ru]", r"data\.languages"),
        ("train.steps=8", "planned for 12 steps"),
    ],
)
def test_other_settings_are_refused_by_name(small_job, change, message):
    run, _ = finished(small_job("fixed"))
    with pytest.raises(UserError, match=message):
        launch(small_job("fixed", change))
    assert steps_kept(run) == [4, 8, 12]


def test_more_steps_can_be_taken_back_until_they_have_begun(small_job):
    finished(small_job("typo"))
    launch(small_job("typo", "train.steps=1400"))
    assert list(losses(finished(small_job("typo", "train.steps=14"))[1])) == [13, 14]


def test_a_run_with_no_checkpoint_yet_may_change(small_job):
    launch(small_job("unborn"))
    assert finished(small_job("unborn", "model.width=16", "train.steps=2"))[0].plan.end == 2


def test_moved_storage_resumes(small_job, tmp_path):
    finished(job := small_job("moved"))
    shutil.copytree(job.storage, tmp_path / "elsewhere")
    assert list(losses(finished(small_job("moved", f"storage={tmp_path}/elsewhere", "train.steps=14"))[1])) == [13, 14]


def test_divergence_stops_the_run_and_keeps_the_good_checkpoints(small_job, monkeypatch):
    run, events = launch(small_job("diverged", "train.steps=40", "train.checkpoint_every=1", "train.valid_every=40"))
    next(event for event in events if isinstance(event, Progress) and event.step == 5)
    forward = LanguageModel.forward
    monkeypatch.setattr(LanguageModel, "forward", lambda *call: forward(*call) * torch.nan)
    with pytest.raises(Diverged, match="by step 15"):
        list(events)
    assert steps_kept(run) == [3, 4, 5]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_loss_falls_in_every_language(small_job, recipe):
    _, events = finished(
        small_job(
            f"learns-{recipe}",
            f"recipe={recipe}",
            "train.steps=100",
            "train.valid_every=10",
            "train.checkpoint_every=100",
        )
    )
    first, *_, last = (event.scores["mlm"] for event in events if isinstance(event, Validated))
    assert [code for code in first if last[code].loss < first[code].loss] == ["en", "ru", "sw"]


def test_a_newer_format_is_refused(small_job):
    run, _ = finished(job := small_job("future", "train.steps=1"))
    record = Path(run.folder.path, "run.json")
    record.write_text(record.read_text().replace(f'"version": {FORMAT_VERSION}', '"version": 99'))
    with pytest.raises(UserError, match="newer release"):
        launch(job)
