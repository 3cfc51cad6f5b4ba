"""XLM's recipe, early stopping, and runs that start from other runs."""

import shutil

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.corpus.helpers import prepared
from tests.train.helpers import final_weights, finished, launch, losses
from xlm_models.errors import UserError
from xlm_platform import api
from xlm_platform.models.checkpoint import OPTIMIZER
from xlm_platform.models.tensors import read_tensors
from xlm_platform.scores.validation import Score
from xlm_platform.train.events import Validated
from xlm_platform.train.planning.recipe import extended
from xlm_platform.train.planning.run import Run
from xlm_platform.train.worker import main
from xlm_platform.train.worker.initial_state import inherited

ALL = "train.objectives={mlm: 1, clm: 1, tlm: 1}"


def test_xlm_follows_its_paper(xlm_job):
    job = xlm_job("unused", "model={layers: 12, width: 1024, heads: 8}", "train.steps=100000")
    run = Run.planned(job, prepared(job)[1])
    assert (run.config.layout, run.config.norm_eps, run.config.languages) == ("xlm", 1e-12, ("en", "ru", "sw"))
    assert (run.optimizer.betas, run.optimizer.clip_norm, run.optimizer.weight_decay) == ((0.9, 0.98), 5, 0)
    plan = extended(run.plan, xlm_job("unused", "train.steps=500000"), run.corpus)
    assert [plan.lr(step - 1) for step in (2000, 4000, 16_000, 400_000)] == pytest.approx([5e-5, 1e-4, 5e-5, 1e-5])


def test_a_mixed_run_resumes_to_the_same_bits(xlm_job):
    whole, _ = finished(xlm_job("mixed-whole", ALL))
    job = xlm_job("mixed-cut", ALL)
    next(event for event in launch(job)[1] if getattr(event, "step", 0) == 7)
    assert_close(final_weights(finished(job)[0].checkpoints), final_weights(whole.checkpoints), atol=0, rtol=0)


@pytest.mark.parametrize(("recipe", "objective"), [("xlm", "clm"), ("xlm", "tlm"), ("xlm-r", "tlm"), ("modern", "tlm")])
def test_each_objective_learns_alone(xlm_job, recipe, objective):
    settings = [
        f"recipe={recipe}",
        f"train.objectives={{{objective}: 1}}",
        "train={steps: 60, valid_every: 10, checkpoint_every: 60}",
    ]
    first, *_, last = (
        e.scores for e in finished(xlm_job(f"{recipe}-{objective}", *settings))[1] if isinstance(e, Validated)
    )
    assert list(last) == [objective]
    assert sum(last[objective][name].loss - score.loss for name, score in first[objective].items()) < 0


def test_early_stopping_counts_across_a_resume_and_the_run_means_its_best(xlm_job, monkeypatch):
    script = iter([5, 4, 4.5, 4.2, 4.1, 4.3, 3, 9, 9, 9, 9, 9])
    monkeypatch.setattr(
        main,
        "Validation",
        lambda *_: lambda *_: {"mlm": {"en": Score(0, 0, 0, 1), "sw": Score(next(script), 0, 0, 1)}},
    )
    settings = ["train={steps: 40, valid_every: 2, checkpoint_every: 2, patience: 3, watch: sw}"]
    job = xlm_job("patient", *settings)
    next(event for event in launch(job)[1] if getattr(event, "step", 0) == 7)
    run, events = finished(job)
    assert list(losses(events)) == [7, 8, 9, 10]
    assert run.early_stopping(run.checkpoints.listed()[-1]).patience_exhausted
    best = api.load_model(run.folder.name).model.state_dict()
    assert_close(best, api.load_model(f"{run.folder}/checkpoints/step-000000004").model.state_dict())
    assert max(losses(finished(xlm_job("patient", *settings, "train.patience=5"))[1])) == 24


def test_a_branch_takes_weights_and_optimizer_to_other_languages_and_longer_rows(small_job, django_corpus):
    parent, _ = finished(small_job("parent", "recipe=xlm", "train.patience=0"))
    settings = [f"model.from={parent.folder}", "data.languages=[de,sw]", "train.seq_len=48", "data.alpha=0"]
    run, events = launch(small_job("branch", *settings))
    assert (run.job.recipe, run.corpus.vocabulary) == ("xlm", parent.corpus.vocabulary)
    assert (run.config.languages, run.config.max_len) == (("de", "en", "ru", "sw"), 48)
    assert run.plan.seed != parent.plan.seed

    (model, state), old = inherited(run, run.weights), final_weights(parent.checkpoints)
    assert torch.equal(model.encoder.embeddings.languages[1:], old["encoder.embeddings.languages"])
    assert torch.equal(model.encoder.embeddings.positions[:32], old["encoder.embeddings.positions"])
    assert torch.equal(
        state["head.bias/exp_avg"], read_tensors(parent.checkpoints.listed()[-1], OPTIMIZER)["head.bias/exp_avg"]
    )

    assert "with its optimizer" in next(events).message
    next(event for event in events if getattr(event, "step", 0) == 7)
    shutil.rmtree(parent.folder.path)
    run, events = finished(small_job("branch", *settings))
    assert list(losses(events)) == list(range(5, 13))
    assert read_tensors(run.checkpoints.listed()[-1], OPTIMIZER)["head.bias/step"] == 24


def test_an_exported_model_goes_on_with_a_new_optimizer_and_its_own_shape(small_job, tmp_path):
    parent, _ = finished(small_job("exported-parent", "recipe=modern"))
    origin = f"model.from={api.export(parent.folder.name, tmp_path / 'hf')}"
    run, events = finished(small_job("from-export", origin))
    assert "with a new optimizer" in events[0].message
    assert (run.config, run.plan.peak_lr) == (parent.config, pytest.approx(parent.plan.peak_lr / 2))
    for change, message in [
        ("model.width=64", "model.width is 64"),
        ("recipe=xlm", "recipe is xlm"),
        ("vocab.size=700", "vocab.size"),
    ]:
        with pytest.raises(UserError, match=f"{message}.* but model.from has"):
            launch(small_job("other", origin, change))


@pytest.mark.parametrize("lang", [None, "sw"])
def test_pipelines_read_the_exports_language_and_langs_any_other(small_job, tmp_path, lang):
    run, _ = finished(small_job("for-pipelines", "recipe=xlm"))
    folder, ours = api.export(run.folder.name, tmp_path / "hf", lang=lang), api.load_model(run.folder.name)
    pipeline = transformers.pipeline("fill-mask", model=str(folder))
    text = f"Enter a {pipeline.tokenizer.mask_token} value"
    inputs = pipeline.tokenizer(text, return_tensors="pt")
    expected = {
        code: [one.probability for one in ours.fill_tokens(inputs["input_ids"][0].tolist(), lang=code)[0]]
        for code in ("en", "ru", "sw")
    }
    assert [one["score"] for one in pipeline(text)] == pytest.approx(expected[lang or "en"], rel=1e-4)
    russian = torch.full_like(inputs["input_ids"], pipeline.model.config.lang2id["ru"])
    logits = pipeline.model(**inputs, langs=russian).logits[inputs["input_ids"] == pipeline.tokenizer.mask_token_id]
    assert logits.softmax(-1).topk(5).values[0].tolist() == pytest.approx(expected["ru"], rel=1e-4)
    assert expected["ru"] != pytest.approx(expected[lang or "en"], rel=1e-2)
    with pytest.raises(UserError, match="has none for fr"):
        api.export(run.folder.name, tmp_path / "other", lang="fr")
