import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.xlm_models.helpers import (
    LAYOUTS,
    as_transformers,
    assert_same_gradients,
    first_lines,
    in_form,
    random_batch,
    random_model,
    small_config,
    transformers_loss,
)
from xlm_models.batch import IGNORED, Inputs
from xlm_models.config import EncoderConfig
from xlm_models.errors import UserError
from xlm_models.huggingface.folder import load_folder, save_folder
from xlm_models.inference import Pretrained
from xlm_platform import api

PUBLISHED = "FacebookAI/xlm-roberta-base"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recompute", [False, True])
def test_loss_and_every_gradient(layout, recompute):
    ours = random_model(small_config(layout))
    batch = random_batch(small_config())
    ours.encoder.recompute = recompute
    theirs = as_transformers(ours)
    loss = ours(batch, 1 / (batch.labels != IGNORED).sum())
    expected = transformers_loss(theirs, batch)
    assert_close(loss, expected)
    loss.backward()
    expected.backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("layout", [*LAYOUTS, "xlm"])
def test_parameter_count(layout):
    config = small_config(layout)
    assert config.parameters == sum(p.numel() for p in random_model(config).parameters())


@pytest.fixture(scope="module", params=LAYOUTS)
def exported(request, tokenizer, tmp_path_factory):
    config = replace(small_config(request.param), vocab_size=tokenizer.size, max_len=48)
    model = random_model(config).eval()
    folder = tmp_path_factory.mktemp("export")
    save_folder(model, tokenizer, folder)
    return model, folder


def test_exported_logits_at_full_length_and_padded(exported, real_lines):
    model, folder = exported
    theirs, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    texts = [" ".join(real_lines["ru"][:40]), "a", *(lines[5] for lines in real_lines.values())]
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = their_tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    assert real.shape[1] == 48
    with torch.no_grad():
        logits = model.logits(Inputs(inputs["input_ids"], real=real))
        assert_close(logits[real], theirs(**inputs).logits[real], atol=1e-4, rtol=0)


def test_fill_mask_equals_the_pipeline(exported, tokenizer):
    model, folder = exported
    text = "Enter a valid <mask> address."
    expected = transformers.pipeline("fill-mask", model=str(folder))(text)
    [guesses] = Pretrained(model, tokenizer).fill_mask(text)
    assert [guess.token for guess in guesses] == [guess["token"] for guess in expected]
    assert [guess.probability for guess in guesses] == pytest.approx([guess["score"] for guess in expected], rel=1e-3)


@pytest.mark.parametrize("layer", [None, 0, 2])
def test_embeddings_are_the_mean_of_their_states(exported, tokenizer, real_lines, layer):
    model, folder = exported
    texts = ["", *real_lines["en"][:60]]
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = their_tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(folder)(**inputs, output_hidden_states=True)
    states = output.last_hidden_state if layer is None else output.hidden_states[layer]
    real = inputs["attention_mask"][..., None]
    vectors = Pretrained(model, tokenizer).embed(texts, layer, truncate=True)
    np.testing.assert_allclose(vectors, (states * real).sum(1) / real.sum(1), atol=1e-4)


def test_one_token_too_many_is_refused(exported, tokenizer):
    model = Pretrained(exported[0], tokenizer)
    assert model.embed(["a " * 46]).shape == (1, 32)
    with pytest.raises(UserError, match="Text 2 has 49 tokens and the model takes 48"):
        model.embed(["a", "a " * 47])
    with pytest.raises(UserError, match="49 tokens"):
        model.fill_mask("a " * 46 + "<mask>")


def test_a_folder_that_transformers_saved_again_loads(exported, tokenizer, real_lines, tmp_path):
    model, folder = exported
    transformers.AutoModelForMaskedLM.from_pretrained(folder).save_pretrained(tmp_path, max_shard_size="200KB")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    loaded, loaded_tokenizer = load_folder(tmp_path)
    assert loaded.config == model.config
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    lines = in_form("NFD", real_lines["vi"])
    assert loaded_tokenizer.encode(lines) == tokenizer.encode(lines)


def test_pickled_weights_are_not_loaded(exported, tmp_path):
    model, folder = exported
    shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(model.state_dict(), tmp_path / "copy" / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled weights are never loaded"):
        load_folder(tmp_path / "copy")


def assert_same_ids_but_for_ties(tokenizer, theirs, lines):
    def score(ids):
        return sum(tokenizer.proto.pieces[i - 1].score for i in ids[1:-1])

    for line, ours, expected in zip(lines, tokenizer.encode(lines), theirs(lines)["input_ids"], strict=True):
        if ours != expected:
            assert tokenizer.decode(ours) == tokenizer.decode(expected), line
            assert score(ours) == pytest.approx(score(expected), abs=1e-4), line


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKD"])
def test_exported_tokenizer_gives_our_ids(tokenizer, real_lines, tmp_path, form):
    save_folder(random_model(EncoderConfig(tokenizer.size, 1, 8, 1, 8)), tokenizer, tmp_path)
    odd = [
        "  two   spaces\t",
        "a\u0085b\u2028c\u00a0d",
        "ｶﾞﾝﾀﾞﾑ ①ﬁ",
        "e\u0301\u0323 x²\u0301",
        "😀😀 new",
        "می\u200cخواهم",
        "a\x01b",
    ]
    lines = in_form(form, odd + first_lines(real_lines))
    assert_same_ids_but_for_ties(tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path), lines)


def test_published_xlm_r_base(real_lines):
    ours = api.load_model(PUBLISHED)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(PUBLISHED)
    assert ours.tokenizer.encode(["Hello world!", "你好，世界"]) == [
        [0, 35378, 8999, 38, 2],
        [0, 6, 124084, 4, 3221, 2],
    ]
    lines = in_form("NFC", first_lines(real_lines, 150))
    assert_same_ids_but_for_ties(ours.tokenizer, their_tokenizer, lines)

    texts = [max(in_language[:20], key=len) for in_language in real_lines.values()]
    inputs = their_tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    with torch.no_grad():
        expected = transformers.AutoModelForMaskedLM.from_pretrained(PUBLISHED)(**inputs).logits[real]
        assert (ours.model.cpu().logits(Inputs(inputs["input_ids"], real=real))[real] - expected).abs().max() < 1e-3
    assert ours.fill_mask("The capital of France is <mask>.")[0][0].text == "Paris"
