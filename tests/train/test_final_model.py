"""Saving before measuring, and which checkpoint a run hands over."""

import itertools
import math

import numpy as np
import pytest
import torch

from tests.corpus.helpers import sentences, write_files
from tests.train.helpers import finished, launch
from xlm_models.model import LanguageModel
from xlm_platform.launch.wire import Rank
from xlm_platform.scores.validation import Score
from xlm_platform.train.advice import advice
from xlm_platform.train.events import Busy, Measured, Validated
from xlm_platform.train.worker import main
from xlm_platform.train.worker.loop import Diverged


def script_validations(monkeypatch, *rounds):
    """Each round is a loss, and how far its tenths lie above and below that."""
    scores = (Score(loss, 0, 9, 100, (loss + noise * np.tile([1, -1], 5)).tolist()) for loss, noise in rounds)
    monkeypatch.setattr(main, "Validation", lambda *_: lambda *_: {"mlm": {"en": next(scores)}})


@pytest.mark.parametrize(
    ("last", "setting", "step"),
    [
        ((6.6, 0.5), "auto", 8),
        ((6.6, 0.5), "last", 12),
        ((4.9, 0.5), "auto", 12),  # Within the noise of the text.
        ((4.63, 0.0), "auto", 12),  # Surely worse, but by too little to matter.
        ((4.63, 0.0), "best", 8),
    ],
)
def test_a_run_hands_over_its_best_only_if_it_ends_clearly_worse(small_job, monkeypatch, tmp_path, last, setting, step):
    script_validations(monkeypatch, (5, 0), (4.6, 0), last)
    run, _ = finished(small_job(tmp_path.name, f"train.final_model={setting}"))
    assert run.checkpoints.chosen(print).record.step == step


def test_a_run_that_learns_its_text_by_heart_is_validated_early_and_told_so(small_job, tmp_path):
    write_files(tmp_path / "text", {"en.txt": sentences(40)})
    data = f"data={{text: {tmp_path}/text, languages: en, held_out_share: 0.5}}"
    train = "train={steps: 256, valid_every: 1000, checkpoint_every: 1000, log_every: 1000}"
    run, events = finished(small_job("by-heart", "recipe=modern", "vocab.size=", "model.width=64", data, train))
    assert [event.step for event in events if isinstance(event, Validated)][-4:] == [32, 64, 128, 256]
    model, last = run.checkpoints.chosen(print).record, run.checkpoints.listed()[-1].record
    assert model.valid_loss < last.valid_loss - 0.5
    told = " ".join(advice(run, model, last, model))
    assert "has overfitted" in told
    assert "Train longer" not in told


def test_a_run_that_has_only_begun_is_told_to_train_longer(small_job):
    run, _ = finished(small_job("only-begun"))
    last = run.checkpoints.listed()[-1].record
    assert "Train longer" in advice(run, last, last, last)[0]


def test_the_last_step_is_saved_before_it_is_validated_and_a_resume_takes_that_up(small_job, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    settings = ["train={valid_every: 100, checkpoint_every: 100}", "evaluate={bits_per_byte: true, max_examples: 5}"]
    whole, _ = finished(small_job("validated-at-once", *settings))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(main, "Validation", lambda *_: killed)
        finished(small_job("validated-later", *settings))
    run, _ = launch(small_job("validated-later", *settings))
    [saved] = run.checkpoints.listed()
    assert (saved.verified().record.step, run.is_over(saved)) == (12, False)

    events = list(main.work(run, saved, Rank(torch.device("cpu")), quick=run.quick_measures()))
    assert [type(event) for event in events if isinstance(event, Validated | Measured)] == [Validated, Measured]
    record, expected = run.checkpoints.listed()[-1].record, whole.checkpoints.listed()[-1].record
    assert (record.files, record.valid, record.awaits_validation) == (expected.files, expected.valid, False)


def test_measuring_begins_once_the_step_is_stored_and_says_how_far_it_is(small_job):
    run, events = launch(small_job("measuring", "train.steps=4", "evaluate={bits_per_byte: true, max_examples: 5}"))
    measuring = (event for event in events if isinstance(event, Busy) and "measuring" in event.doing)
    assert next(measuring).doing == "step 4: measuring bits per byte in en, 1 of 3"
    assert run.checkpoints.listed()[-1].verified().record.valid
    assert len(list(measuring)) == 2


def test_a_step_whose_validation_diverges_is_not_kept(small_job, monkeypatch):
    script_validations(monkeypatch, (5, 0), (math.nan, 0))
    run, events = launch(small_job("diverged-in-validation"))
    with pytest.raises(Diverged, match="by step 8"):
        list(events)
    assert [checkpoint.record.step for checkpoint in run.checkpoints.listed()] == [4]


def test_a_validation_on_a_skipped_step_counts_for_the_best(small_job, monkeypatch):
    calls, forward = itertools.count(1), LanguageModel.forward
    monkeypatch.setattr(LanguageModel, "forward", lambda *call: forward(*call) * (torch.nan if next(calls) == 8 else 1))
    script_validations(monkeypatch, (5, 0), (4, 0), (6, 0))
    run, _ = finished(small_job("best-when-skipped"))
    assert run.checkpoints.best(12).record.step == 8
