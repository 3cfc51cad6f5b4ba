import subprocess
import sys

import pytest

from xlm_models.errors import UserError
from xlm_platform.corpus.manifest import Corpus, Vocabulary
from xlm_platform.network.uris import without_secrets
from xlm_platform.settings.load import load_either, load_job
from xlm_platform.settings.templates import TEMPLATES, write_template
from xlm_platform.train.planning.recipe import encoder_config


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "my.yaml").write_text(text, encoding=encoding, newline="")
        return load_job(tmp_path / "my.yaml", overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_codes_are_text_and_numbers_are_numbers(load, encoding):
    job = load(
        "name: 2027-01-02\r\ndata: {text: é, languages: [no, nan, on, y]}\r\n"
        "train: {lr: 1e-4, steps: 1e3}\r\nmodel:\r\n",
        encoding=encoding,
    )
    assert (job.name, job.data.languages) == ("2027-01-02", ["no", "nan", "on", "y"])
    assert (job.train.lr, job.train.steps) == (1e-4, 1000)


def test_paths_count_from_where_they_were_written(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    job = load("data: {text: [a, {path: ../b, language: sw}, 's3://c/d']}\ntracking: {uri: 'sqlite:///m.db'}")
    assert [source.path for source in job.data.text] == [f"{tmp_path}/a", f"{tmp_path.parent}/b", "s3://c/d"]
    assert (job.name, job.storage, job.tracking.uri) == ("my", f"{tmp_path}/runs", f"sqlite:///{tmp_path}/m.db")
    assert load("data: {text: a}", "storage=out").storage == f"{tmp_path.parent}/out"
    assert load_job(job) == job


def test_a_recipe_fills_in_only_what_is_not_given(load):
    job = load("recipe: xlm\ndata: {text: a, parallel: b}\nvocab: {alpha: 0.9}")
    assert (job.data.alpha, job.data.unit, job.vocab.kind, job.vocab.alpha) == (0.7, "lines", "bpe", 0.9)
    assert (job.train.seq_len, job.train.patience, job.train.objectives) == (256, 10, {"mlm": 1, "tlm": 1})
    other = load_job(job, ["recipe=xlm-r", "data.parallel="])
    assert (other.data.alpha, other.vocab.kind, other.train.patience, other.train.objectives) == (
        0.3,
        "unigram",
        0,
        {"mlm": 1},
    )


def test_overrides(load):
    job = load(
        "data: {text: a}\nmodel: {size: tiny, dropout: 0.2}",
        "model={width: 256}",
        "data.languages=no",
        "train.steps=50",
    )
    assert (job.model.shape, job.model.dropout, job.data.languages, job.train.steps) == ((2, 256, 4), 0.2, ["no"], 50)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "Unknown setting train.step. Did you mean train.steps?"),
        ("steps=5", "Did you mean train.steps?"),
        ("trian.steps=5", "Did you mean train?"),
        ("train.steps=0", "train.steps is 0, but should be greater than 0."),
        ("train.steps=true", "should be a number"),
        ("train.steps=1.5", "train.steps is 1.5"),
        ("train.lr=.nan", "train.lr is nan"),
        ("data.alpha=3", "less than or equal to 1"),
        ("data.text=", "data.text is None"),
        ("model=base", "model should hold settings, such as model.size"),
        ("model.size=huge", "one of tiny, mini, small, base, large, xl"),
        ("model.heads=7", "768 cannot be split into 7 heads"),
        ("cluster.workers=300", "less than one row for each"),
        ("train.warmup_steps=200000", "more than train.steps"),
        ("train.objectives={tlm: 1}", "needs bitext in data.parallel"),
        ("train.objectives={clm: 1}", "clm needs recipe: xlm"),
        ("train.objectives={mlm: 0}", "some objective a weight above 0"),
        ("vocab={codes: c, size: 100}", "leave out vocab.kind and vocab.size"),
        ("model.form=x", "Did you mean model.from?"),
        ("data={aliases: {swh: sw}, languages: [swh]}", "renames; write sw"),
        ("name=../x", "names the run's folder"),
        ("name=prepared", "taken"),
        ("train.steps", "Write key=value"),
        ("data.languages=[en", "not valid YAML"),
    ],
)
def test_a_mistake_gets_one_line(load, override, message):
    with pytest.raises(UserError) as caught:
        load("data: {text: a}", override)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("name: x", "data.text is required"),
        ("a: 1\na: 2", "line 2: found duplicate key"),
        ("data:\n\ttext: a", "line 2"),
    ],
)
def test_a_broken_file(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_help_and_a_wrong_setting_wait_for_no_heavy_library(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {text: corpus}")
    for arguments in (["--help"], ["train", "job.yaml", "train.stepz=1"], ["plan", "job.yaml", "train.lr={9%: -1}"]):
        command = [sys.executable, "-X", "importtime", "-m", "xlm_platform", *arguments]
        loaded = set(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.split())
        assert loaded & {"pydantic", "numpy", "pyarrow", "ray", "torch", "mlflow"} == {"pydantic"}


@pytest.mark.parametrize("template", sorted(path.stem for path in TEMPLATES.glob("*.yaml")))
def test_templates_load_and_never_overwrite(template, tmp_path):
    write_template(template, tmp_path / "job.yaml")
    assert load_either(tmp_path / "job.yaml").name != "job"
    with pytest.raises(UserError, match="exists already"):
        write_template(template, tmp_path / "job.yaml")


def test_base_has_the_published_size():
    # transformers counts 278,295,186, with two unused positions and a token type.
    corpus = Corpus("", Vocabulary("", "", 250_002), {}, {}, "")
    assert encoder_config(load_job(TEMPLATES / "xlm-r-base.yaml"), corpus).parameters == 278_295_186 - 3 * 768


def test_passwords_are_dropped_from_uris():
    assert without_secrets("at postgresql://me:pw@host/db and s3://b/a@b") == "at postgresql://host/db and s3://b/a@b"


def nested_aliases(first="[x]", repeat="[{}]"):
    """Ten levels, each of which repeats the one before it nine times."""
    levels = [f"a{level}: &a{level} " + repeat.format(", ".join([f"*a{level - 1}"] * 9)) for level in range(1, 11)]
    return "{" + ", ".join([f"a0: &a0 {first}", *levels]) + "}"


OVERSIZED = {
    "aliases": (nested_aliases(), "over 100,000 keys and values"),
    "merges": (nested_aliases("{x: 1}", "{{<<: [{}]}}"), "over 100,000 keys and values"),
    "a repeated text": (f"[&a {'x' * 20_000}, {'*a, ' * 1000}]", "over 16,000,000 characters"),
    "brackets": ("[" * 2000 + "]" * 2000, "over 32 levels"),
    "a list in itself": ("&a [*a]", "contains itself"),
    "a mapping merged into itself": ("&a {<<: *a}", "contains itself"),
    "bytes": ("x" * (3 << 20), "over 2 MiB"),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_an_oversized_file_or_override_is_refused_at_its_limit(load, case):
    value, limit = OVERSIZED[case]
    with pytest.raises(UserError, match=rf"my\.yaml .*{limit}"):
        load(f"data: {{text: a}}\nsearch: {{space: {value}}}")
    with pytest.raises(UserError, match=rf"^The value of search\.space .*{limit}"):
        load("data: {text: a}", f"search.space={value}")


def test_a_mapping_and_a_dotted_key_have_the_same_limits():
    in_itself, shared, deep = [], ["x"], []
    in_itself.append(in_itself)
    for _ in range(10):
        shared = (shared,) * 9
    for _ in range(2000):
        deep = [deep]
    for value, limit in [(in_itself, "contains itself"), (shared, "over 100,000"), (deep, "over 32 levels")]:
        with pytest.raises(UserError, match=limit):
            load_job({"data": {"text": "a"}, "search": {"space": {"a": value}}})
    with pytest.raises(UserError, match="over 32 levels"):
        load_job({"data": {"text": "a"}}, ["a." * 2000 + "a=1"])


def test_thousands_of_sources_and_ordinary_aliases_load(load):
    sources = "".join(f"  - {{path: corpus/{number}.txt, language: x{number}}}\n" for number in range(3000))
    job = load(f"data:\n languages: &few [x1, x2]\n text:\n{sources}evaluate: {{languages: *few}}")
    assert (len(job.data.text), job.evaluate.languages) == (3000, ["x1", "x2"])


def test_overrides_leave_the_callers_mapping_alone():
    settings = {"data": {"text": "a", "weights": {"en": 1}}}
    assert load_job(settings, ["data.weights.sw=2", "data.weights.zu=3"]).data.weights == {"en": 1, "sw": 2, "zu": 3}
    assert settings == {"data": {"text": "a", "weights": {"en": 1}}}


@pytest.mark.parametrize(
    "override",
    [
        "train.steps=" + "x" * 50_000,
        "model=" + "x" * 50_000,
        "x" * 50_000,
        "x" * 50_000 + "=1",
        "train.steps=*" + "x" * 50_000,
        "train.steps=" + "9" * 5000,
        "train.steps=!!bool maybe",
        "train={" + ", ".join(f"key{number}: 1" for number in range(1000)) + "}",
    ],
    ids=lambda override: override[:16],
)
def test_a_message_stays_short(load, override):
    with pytest.raises(UserError) as caught:
        load("data: {text: a}", override)
    assert len(str(caught.value)) < 800


@pytest.mark.parametrize(
    ("key", "value"),
    [("data.languages", "[en, {}]"), ("data.text", "{{path: a, language: {}}}"), ("train.watch", "{}")],
)
@pytest.mark.parametrize(
    ("code", "message"),
    [(r'"\e[2Jsw"', r"'\x1b[2Jsw', but a language code cannot hold control"), ("x" * 300, "and this has 300")],
    ids=["escape", "long"],
)
def test_an_unfit_language_code_is_refused_and_shown_escaped(load, key, value, code, message):
    with pytest.raises(UserError, match=f"^{key}") as caught:
        load("data: {text: a}", f"{key}={value.format(code)}")
    assert message in str(caught.value)
    assert str(caught.value).isprintable()
