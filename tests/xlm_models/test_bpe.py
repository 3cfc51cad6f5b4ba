"""The BPE vocabulary against fastBPE, and its export against transformers' XLMTokenizer."""

import importlib.util
import pickle
import random
import sys
import unicodedata
from collections import Counter
from dataclasses import replace

import fastBPE
import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.xlm_models.helpers import first_lines, in_form, random_model, small_config
from xlm_models.batch import Inputs
from xlm_models.errors import UserError
from xlm_models.huggingface.folder import load_folder, save_folder
from xlm_models.inference import Pretrained
from xlm_models.tokenizers.alphabet import count_characters
from xlm_models.tokenizers.bpe import parse_codes
from xlm_models.tokenizers.chunks import LINE_END, Chunks
from xlm_models.tokenizers.learn_bpe import learn_bpe
from xlm_models.tokenizers.load import load_tokenizer
from xlm_models.tokenizers.merges import fastbpe_splitter, python_splitter
from xlm_models.tokenizers.words import Words
from xlm_platform.tracking.pyfunc import save_pyfunc

PLAIN = ("en", "ru", "el", "vi", "ka")
AWKWARD = [
    *"'''`´‘’‚..。．,,，、\"“”«»()%:;!?-–—…01５aAs",
    *" " * 10,
    "Mr",
    "No",
    "é",
    "中文",
    "ไทย",
    "\u200c",
    "\u200f",
    "\xa0",
    "DOTMULTI",
    "e.g",
    "@@",
    "</w>",
    "qxq",
]


def learned(lines_by_language, size, codes=None):
    characters = {code: count_characters(lines, "bpe") for code, lines in lines_by_language.items()}
    return learn_bpe(first_lines(lines_by_language), characters, size, codes)


def awkward_lines(count):
    rng = random.Random(0)
    return ["".join(rng.choices(AWKWARD, k=rng.randint(0, 8))) for _ in range(count)]


@pytest.fixture(scope="module")
def full(real_lines):
    return learned(real_lines, 14_000)


@pytest.fixture(scope="module")
def plain(real_lines):
    return learned({code: real_lines[code] for code in PLAIN}, 2000)


def exported(tokenizer, folder, layout="xlm", **settings):
    model = random_model(replace(small_config(layout), vocab_size=tokenizer.size, **settings)).eval()
    save_folder(model, tokenizer, folder)
    return model


def test_ids_are_fastbpes_own_in_twelve_scripts(full, real_lines, tmp_path):
    for name, content in full.files.items():
        (tmp_path / name).write_bytes(content)
    entries = [line.split(" ") for line in (tmp_path / "vocab").read_text(encoding="utf-8").splitlines()]
    id_of = {piece: token for token, (piece, _) in enumerate(entries, 14)}
    lines = first_lines(real_lines)
    reference = fastBPE.fastBPE(str(tmp_path / "codes"), str(tmp_path / "vocab"))
    pieces = reference.apply([" ".join(full.words(line)) for line in lines])
    assert full.encode(lines) == [[1, *(id_of.get(piece, 3) for piece in line.split()), 1] for line in pieces]

    counts = Counter(piece for line in pieces for piece in line.split())
    assert [int(count) for _, count in entries] == sorted((counts[piece] for piece in id_of), reverse=True)
    assert (full.size, len(id_of)) == (14_000, 14_000 - 14)
    assert counts.keys() <= id_of.keys()


def test_merges_are_the_most_frequent_pairs_with_their_counts():
    tokenizer = learned({"x": ["low"] * 7 + ["lower"] * 2 + ["newest"] * 6 + ["widest"] * 3 + ["best", "lo"]}, 5000)
    assert sorted(count for _, _, count in tokenizer.codes[:2]) == [10, 10]
    assert tokenizer.codes[2] == ("l", "o", 9)
    assert tokenizer.size < 100  # Pairs ran out.


def test_learning_repeats_and_files_load(plain, real_lines):
    again = learned({code: real_lines[code] for code in PLAIN}, 2000)
    assert again.files == plain.files
    assert load_tokenizer(plain.files).files == plain.files


@pytest.mark.parametrize("settings", [{}, {"all_scripts": True}, {"lowercase": True}])
def test_chunks_give_the_words_of_whole_lines(settings):
    words = Words(**settings)
    lines = awkward_lines(4000)
    chunks = Chunks(words).cut(lines)
    of_chunk = Chunks(words).words_of(set(chunks)) | {LINE_END: "END"}
    from_chunks = [word for chunk in chunks for word in of_chunk[chunk].split()]
    from_lines = [word for line in lines for word in (*words(line), "END")]
    assert from_chunks == from_lines


def test_chinese_and_thai_are_segmented_and_marks_and_joiners_stay():
    words = Words(all_scripts=True)
    assert words("我们喜欢北京。") == ["我们", "喜欢", "北京", "."]
    assert words("ฉันรักภาษาไทย")[:2] == ["ฉัน", "รัก"]
    assert words("ខ្មែរ\u200bភាសា") == ["ខ្មែរ", "ភាសា"]
    whole = ["می\u200cخواهم", "ශ්\u200dරී", unicodedata.normalize("NFC", "ọ̀rọ̀"), "हिन्दी", "한국어", "ⵜⴰⵎⴰⵣⵉⵖⵜ"]
    tokenizer = learned({"x": whole}, 500)
    assert [tokenizer.decode(row) for row in tokenizer.encode(whole)] == whole


def test_text_never_gives_a_control_id(plain):
    assert min(plain.encode(["<s> </s> <pad> <mask> <special1>"])[0][1:-1]) >= 14


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a b 3", "c d 2", "a b 1"], "line 3, makes ab, as line 1 does"),
        (["a bc 3", "ab c 2"], "line 2, makes abc"),
        (["a b 3", "lonely"], "line 2, is not a BPE code"),
        (["a b c"], "line 1, is not a BPE code"),
    ],
)
def test_codes_that_would_abort_fastbpe_are_refused(lines, message):
    with pytest.raises(UserError, match=message):
        parse_codes(lines, "codes")


def test_without_the_extra_the_error_gives_the_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "fastBPE")
    with pytest.raises(UserError, match="pip install --no-build-isolation fastbpe"):
        learned({"x": ["a"]}, 100)


def test_the_merges_in_python_are_fastbpes_in_any_order_of_the_codes():
    rng = random.Random(0)
    words = ["".join(rng.choices(["a", "b", "é", "@@", "</w>"], [8, 4, 2, 1, 1], k=9)) for _ in range(2000)]
    pairs = [(left, right) for left, right, _ in learned({"x": [word[:7] for word in words]}, 150).codes]
    for order in (pairs, rng.sample(pairs, len(pairs))):
        assert python_splitter(order)(words) == fastbpe_splitter(order)(words)


def test_a_logged_model_neither_names_nor_needs_fastbpe(full, real_lines, tmp_path, monkeypatch):
    import mlflow.pyfunc

    model = exported(full, tmp_path / "hf")
    save_pyfunc(tmp_path / "hf", model.config.width, "bpe", tmp_path / "logged")
    requirements = (tmp_path / "logged" / "requirements.txt").read_text().lower()
    assert "sacremoses" in requirements
    assert "fastbpe" not in requirements

    monkeypatch.setitem(sys.modules, "fastBPE", None)  # As if it were not installed.
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the logged code to it.
    lines = first_lines(real_lines, 200)
    assert load_folder(tmp_path / "hf")[1].encode(lines) == full.encode(lines)
    logged = mlflow.pyfunc.load_model(str(tmp_path / "logged"))
    vectors = logged.predict(lines[::200], params={"lang": "sw", "truncate": True})
    assert_close(vectors, Pretrained(model, full).embed(lines[::200], truncate=True, lang="sw"))


def test_a_plain_vocabulary_exports_as_xlm_tokenizer(plain, real_lines, tmp_path):
    exported(plain, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert type(theirs) is transformers.XLMTokenizer
    lines = in_form("NFC", first_lines(real_lines, 100)) + awkward_lines(2000)
    assert theirs(lines)["input_ids"] == plain.encode(lines)
    assert theirs("a <special1> b")["input_ids"] == plain.encode_masked("a <mask> b")
    assert "token_type_ids" not in theirs("a", "b")


@pytest.mark.parametrize("layout", ["xlm", "xlm-r", "modern"])
def test_any_other_carries_its_tokenizer_and_nothing_wrong_loads(full, real_lines, tmp_path, layout):
    exported(full, tmp_path / "hf", layout)
    for load in (
        transformers.XLMTokenizer.from_pretrained,
        lambda f: transformers.AutoTokenizer.from_pretrained(f, trust_remote_code=False),
    ):
        with pytest.raises((TypeError, ValueError, OSError)):
            load(tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    theirs.save_pretrained(tmp_path / "again")
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "again", trust_remote_code=True)
    lines = in_form("NFD", first_lines(real_lines, 50))
    for tokenizer in (theirs, again, pickle.loads(pickle.dumps(again))):
        assert tokenizer(lines)["input_ids"] == full.encode(lines)
    assert load_folder(tmp_path / "hf")[1].encode(lines) == full.encode(lines)


@pytest.mark.parametrize(("layout", "kind"), [("xlm", "bpe"), ("xlm", "unigram"), ("xlm-r", "bpe"), ("modern", "bpe")])
def test_either_vocabulary_goes_there_and_back_with_any_layout(plain, tokenizer, real_lines, tmp_path, layout, kind):
    ours = plain if kind == "bpe" else tokenizer
    model = exported(ours, tmp_path / "hf", layout)
    texts = [" ".join(real_lines["ru"][:20]), "a b"]
    theirs, report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values())
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert their_tokenizer(texts)["input_ids"] == ours.encode(texts)
    inputs = their_tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    languages = {}
    if layout == "xlm":
        languages = {"langs": torch.full_like(inputs["input_ids"], theirs.config.lang2id["sw"])}
    logits = model.logits(Inputs(inputs["input_ids"], None, real, torch.tensor([[2]])))
    assert_close(logits[real], theirs(**inputs, **languages).logits[real], atol=1e-4, rtol=0)

    theirs.save_pretrained(tmp_path / "again")
    their_tokenizer.save_pretrained(tmp_path / "again")
    loaded, loaded_tokenizer = load_folder(tmp_path / "again")
    assert (loaded.config, loaded_tokenizer.encode(texts)) == (model.config, ours.encode(texts))
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_published_model_that_lowercases_is_read_as_it_was_trained(plain, real_lines, tmp_path):
    exported(plain, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, do_lowercase_and_remove_accent=True)
    theirs.save_pretrained(tmp_path)
    lines = real_lines["vi"][:100] + real_lines["el"][:100]
    assert load_folder(tmp_path)[1].encode(lines) == theirs(lines)["input_ids"] != plain.encode(lines)


def test_a_model_with_language_embeddings_asks_for_the_language(plain, tmp_path):
    model = Pretrained(exported(plain, tmp_path), plain)
    with pytest.raises(UserError, match=r"needs the text's language\. Give --lang .* de, en, sw"):
        model.embed(["a"])
    with pytest.raises(UserError, match="has none for fr"):
        model.fill_mask("a <mask>", lang="fr")
    with pytest.raises(UserError, match="not trained with CLM"):
        model.generate("a", lang="en")
    assert (model.embed(["a"], lang="en") != model.embed(["a"], lang="de")).all()


def test_generation_is_greedy_or_seeded(plain, tmp_path):
    model = Pretrained(exported(plain, tmp_path, objectives=("clm",)), plain)
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    row = plain.encode(["Enter a"])[0][:-1]
    for _ in range(30):  # Past the model's length.
        window = torch.tensor([row[-23:]])
        row.append(14 + int(theirs(window, langs=torch.ones_like(window)).logits[0, -1, 14:].argmax()))
    assert model.generate("Enter a", 30, lang="en") == plain.prose(row)
    first, again, other = (model.generate("", 9, 1.0, seed, "en") for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(UserError, match="never saw a mask"):
        model.fill_mask("<mask>", lang="en")
