"""An export is the same model in transformers 4.57 and 5, or fails to load in 4.

`make test` puts version 4 into a side folder of the environment. XLM_TRANSFORMERS_4 names another such folder.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.xlm_models import in_transformers_4
from tests.xlm_models.helpers import in_form, random_model, save_bert, small_config
from tests.xlm_models.test_bpe import learned
from xlm_models.batch import Inputs
from xlm_models.config import Task
from xlm_models.huggingface.config import from_hf_config
from xlm_models.huggingface.folder import load_folder
from xlm_models.tasks import TaskModel
from xlm_platform import api
from xlm_platform.models.export import write_export

VERSION_4 = Path(os.environ.get("XLM_TRANSFORMERS_4") or Path(sys.prefix, "transformers-4"))
pytestmark = pytest.mark.skipif(not VERSION_4.is_dir(), reason="`make test` installs transformers 4")

TASKS = {
    "classification": Task("classification", ("a", "b", "c")),
    "regression": Task("regression", ("score",)),
    "tagging": Task("tagging", ("X", "Y")),
}
CONFIGS = {
    "xlm-r": small_config("xlm-r"),
    "xlm-r-xl": small_config("xlm-r-xl"),
    "xlm": small_config("xlm"),
    "modern": replace(small_config("modern"), local_layers=(1,), local_rope_theta=300.0),
}
VARIANTS = {
    "causal": replace(CONFIGS["xlm"], objectives=("clm",)),
    "all-global": replace(CONFIGS["modern"], local_layers=()),
    "first-global": replace(CONFIGS["modern"], local_layers=(1, 2)),
}
BEYOND_VERSION_4 = {
    "first-local": replace(CONFIGS["modern"], local_layers=(0, 1)),
    "uneven": replace(CONFIGS["modern"], layers=4, local_layers=(1,)),
}
KINDS = ["unigram", "bpe", "carried", *TASKS]
NAMES = [*(f"{layout}.{kind}" for layout in CONFIGS for kind in KINDS), *VARIANTS]


@pytest.fixture(scope="module")
def texts(real_lines):
    one_of_each = [lines[5] for lines in real_lines.values()]
    return in_form("NFC", [" ".join(real_lines["ru"][:20]), "a b", *one_of_each])


@pytest.fixture(scope="module")
def models(tokenizer, real_lines, tmp_path_factory):
    """Make each model with its tokenizer, by name."""
    vocabularies = {
        "unigram": tokenizer,
        "bpe": learned({code: real_lines[code][:300] for code in ("en", "ru")}, 500),
        "carried": learned({code: real_lines[code][:300] for code in ("ru", "zh_Hans", "fa")}, 2000),
    }

    def model_of(config, vocabulary):
        return random_model(replace(config, vocab_size=vocabulary.size)).eval()

    made = {name: (model_of(config, tokenizer), tokenizer) for name, config in (VARIANTS | BEYOND_VERSION_4).items()}
    for layout, config in CONFIGS.items():
        for kind, vocabulary in vocabularies.items():
            made[f"{layout}.{kind}"] = model_of(config, vocabulary), vocabulary
        for kind, task in TASKS.items():
            made[f"{layout}.{kind}"] = TaskModel.on(model_of(config, tokenizer), task, 0).eval(), tokenizer
    bert = api.load_model(save_bert(tmp_path_factory.mktemp("bert")))
    for kind, task in TASKS.items():
        made[f"bert.{kind}"] = bert.model.for_task(task, 0).eval(), bert.tokenizer
    return made


@pytest.fixture(scope="module")
def root(models, texts, tmp_path_factory):
    """Export every model, and have transformers 4 read them all."""
    root = tmp_path_factory.mktemp("versions")
    for name, (model, vocabulary) in models.items():
        write_export(model, vocabulary, None, root / "exports" / name)
    (root / "texts.json").write_text(json.dumps(texts))
    variables = {"PYTHONPATH": str(VERSION_4), "HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(root / "modules")}
    command = [sys.executable, in_transformers_4.__file__, root]
    subprocess.run(command, env=os.environ | variables, stdin=subprocess.DEVNULL, check=True)
    return root


@pytest.fixture(scope="module")
def in_version_4(root):
    return torch.load(root / "results.pt")


def assert_our_logits(model, outputs):
    """The logits of padding mean nothing, and are left out."""
    tokens = outputs["inputs"]["input_ids"]
    real = outputs["inputs"]["attention_mask"].bool()
    english = torch.tensor([[1]])
    logits = model.logits(Inputs(tokens, None, real, english, causal=model.config.causal))
    if outputs["logits"].ndim == 2:
        assert_close(logits[:, 0], outputs["logits"], atol=1e-4, rtol=0)
    else:
        assert_close(logits[real], outputs["logits"][real], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*NAMES, *(f"bert.{kind}" for kind in TASKS)])
def test_both_versions_read_an_export_as_the_model_that_was_exported(models, root, texts, in_version_4, name):
    model, vocabulary = models[name]
    old = in_version_4[name]
    new = in_transformers_4.read(root / "exports" / name, texts)[2]
    assert old.get("error") is None
    assert old["report"] == new["report"] == []
    assert old["labels"] == new["labels"]
    for key in ("inputs", "pair", "logits_without_mask"):
        assert_close(old[key], new[key], atol=1e-4, rtol=0)
    assert_our_logits(model, old)
    assert_our_logits(model, new)
    pair = vocabulary.pair(*(row[1:-1] for row in vocabulary.encode(texts[1:3])))
    assert old["pair"]["input_ids"][0, :8].tolist() == pair[:8]


@pytest.mark.parametrize("name", BEYOND_VERSION_4)
def test_what_version_4_cannot_express_fails_there_and_loads_in_5(models, root, texts, in_version_4, name):
    assert "TypeError" in in_version_4[name].get("error", "")
    assert_our_logits(models[name][0], in_transformers_4.read(root / "exports" / name, texts)[2])


@pytest.mark.parametrize("name", NAMES)
def test_what_version_4_saved_is_imported(models, root, texts, name):
    model, vocabulary = models[name]
    loaded, loaded_vocabulary = load_folder(root / "saved" / name)
    assert loaded.config == model.config
    assert loaded_vocabulary.encode(texts) == vocabulary.encode(texts)
    assert_close(loaded.state_dict(), load_folder(root / "exports" / name)[0].state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["modern.unigram", "all-global", "first-global"])
def test_a_modernbert_config_with_only_the_keys_of_version_4_is_imported(models, root, name):
    config = json.loads((root / "saved" / name / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    assert from_hf_config(config) == models[name][0].config
