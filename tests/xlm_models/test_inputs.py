"""What a loaded model takes: one string, lists and tables of texts, and texts far longer than it reads."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from tests.xlm_models.helpers import random_model, small_config
from xlm_models.config import Task
from xlm_models.errors import UserError
from xlm_models.inference import Pretrained
from xlm_models.tasks import TaskModel
from xlm_platform.finetune.batches import task_rows
from xlm_platform.tasks.examples import Example


@pytest.fixture
def model(tokenizer):
    config = replace(small_config(), vocab_size=tokenizer.size, objectives=("mlm", "clm"))
    return Pretrained(random_model(config), tokenizer)


@pytest.fixture
def tokenized(tokenizer, monkeypatch):
    """Record the length of each text that reaches the tokenizer."""
    lengths = []
    encode = tokenizer.encode_stream

    def recording(lines, threads=1):
        lengths.extend(map(len, lines))
        return encode(lines, threads)

    monkeypatch.setattr(tokenizer, "encode_stream", recording)
    return lengths


def fine_tuned(model, kind):
    labels = ("score",) if kind == "regression" else ("X", "Y")
    return Pretrained(TaskModel.on(model.model, Task(kind, labels), 0), model.tokenizer)


def test_one_string_gives_one_vector(model):
    assert model.embed("one string").shape == (32,)
    np.testing.assert_array_equal(model.embed("one string"), model.embed(["one string"])[0])


def test_a_long_text_gets_the_vector_of_its_first_tokens_in_every_script(model, real_lines):
    for lines in real_lines.values():
        for text in (" ".join(lines), "".join(lines).replace(" ", "")):
            [row] = model.tokenizer.encode([text])
            with torch.no_grad():
                expected = model.model.encoder(model.inputs([[*row[:23], row[-1]]], None))[0].mean(0)
            np.testing.assert_allclose(model.embed(text, truncate=True), expected, atol=1e-6)


def test_a_huge_text_is_cut_or_refused_before_it_is_tokenized(model, tokenized):
    short = "Enter a valid date. " * 20
    huge = short * 100_000
    with pytest.raises(UserError, match=r"Text 2 has 40,000,000 characters .*--truncate"):
        model.embed(["a", huge])
    with pytest.raises(UserError, match="40,000,006 characters and the model takes 24 tokens"):
        model.fill_mask(huge + "<mask>")
    np.testing.assert_array_equal(model.embed(huge, truncate=True), model.embed(short, truncate=True))
    assert model.generate(huge, 5)[len(huge) :] == model.generate(short, 5)[len(short) :] != ""
    for kind in ("classification", "tagging"):
        task = Task(kind, ("X",))
        rows = [
            task_rows([Example((text, "a"), ("X", "X"))], "en", task, model.tokenizer, model.model.config, 16)
            for text in (huge, short)
        ]
        assert [row.tokens.tolist() for row in rows[0]] == [row.tokens.tolist() for row in rows[1]]
    assert max(tokenized) == 4096


def test_predict_takes_pairs_arrays_and_tables(model):
    regressor = fine_tuned(model, "regression")
    texts = ["Enter a date", "It is required"]
    pairs = [("Enter a date", "now"), ("It is", "required")]
    for same in (np.array(texts), pd.Series(texts), pd.DataFrame({"text": texts}), iter(texts)):
        assert regressor.predict(same) == regressor.predict(texts)
    assert regressor.predict(pd.DataFrame(pairs)) == regressor.predict(pairs) != regressor.predict(texts)
    assert regressor.predict([]) == []


def test_a_tagger_gives_every_word_of_a_long_sentence_a_tag(model):
    tags = fine_tuned(model, "tagging").predict(["Enter a valid date " * 30, "", ["New York"]])
    assert [len(sentence) for sentence in tags] == [120, 0, 1]
    assert set(tags[0]) <= {"X", "Y"}


@pytest.mark.parametrize("item", [None, ("a", "b", "c"), {"text": "a"}, ("a", 1)])
def test_predict_names_what_is_no_text(model, item):
    with pytest.raises(UserError, match="Text 2 is neither a string nor a pair of strings"):
        fine_tuned(model, "classification").predict(["a", item])


def test_predict_needs_a_task(model):
    with pytest.raises(UserError, match="has no head for a task"):
        model.predict(["a"])
