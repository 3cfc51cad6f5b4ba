"""The docs, the help and the editor's schema agree with the code. tests/on_ray runs the docs' commands."""

import json
import re
import shlex

import jsonschema
import pytest
import typer.main
from ruamel.yaml import YAML
from typer.testing import CliRunner

from tests.docs import PAGES, ROOT, blocks, commands
from xlm_platform import api
from xlm_platform.cli.commands import app
from xlm_platform.evaluate.data import data_settings
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.json_schema import editor_schema
from xlm_platform.settings.load import kind_of, load, load_job
from xlm_platform.settings.pretraining import Job
from xlm_platform.settings.reference import with_current_tables
from xlm_platform.settings.templates import TEMPLATES

XLM = typer.main.get_command(app)
LEAVES = {**XLM.commands, **{f"jobs {name}": own for name, own in XLM.commands["jobs"].commands.items()}}
EXAMPLES = [shlex.split(own.epilog.partition("xlm ")[2]) for name, own in LEAVES.items() if name != "jobs"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.mark.parametrize("arguments", [*EXAMPLES, *(one for page in PAGES for one in commands(page))], ids=" ".join)
def test_a_command_that_is_shown_has_real_options_and_settings(arguments):
    words = 2 if arguments[0] == "jobs" else 1
    context = LEAVES[" ".join(arguments[:words])].make_context("xlm", arguments[words:])
    overrides = context.params.get("overrides") or ()
    if arguments[0] == "evaluate":
        data_settings(context.params["measure"], context.params["data"], overrides, None, None, None)
    elif any(override.startswith("task.") for override in overrides):
        load(FinetuneJob, {"task": {"data": "task"}, "model": {"from": "a/b"}}, overrides)
    else:
        load_job({"data": {"text": "corpus"}, "model": {"from": "a/b"}}, overrides)


def test_the_shell_completes_commands():
    variables = {"_XLM_COMPLETE": "complete_bash", "COMP_WORDS": "xlm fi", "COMP_CWORD": "1"}
    assert set(CliRunner().invoke(app, env=variables, prog_name="xlm").output.split()) == {"fill-mask", "finetune"}


@each_page
def test_settings_that_are_shown_load(page):
    for block in blocks(page, "yaml"):
        settings = YAML(typ="safe", pure=True).load(block)
        kind = kind_of(settings)
        if kind is Job:
            settings = {"data": {"text": "corpus"}} | settings
        load(kind, settings)
        jsonschema.validate(json.loads(json.dumps(settings)), editor_schema(kind))


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_has_every_key_and_command():
    text = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("jobs.md", "searches.md"))
    assert text == with_current_tables(text), "Run `make docs`."
    assert [key for key in [*Job.settings(), *FinetuneJob.settings()] if f"| `{key}` |" not in text] == []
    assert [name for name in XLM.commands if f"`xlm {name}" not in text] == []


def test_the_papers_ideas_point_at_real_files():
    table = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("## The papers' ideas")[1]
    for path in re.findall(r"`([\w/]+\.py)`", table.partition("\n## ")[0]):
        assert (ROOT / "xlm_models" / path).exists() or (ROOT / "platform" / "xlm_platform" / path).exists()


@pytest.mark.parametrize("template", sorted(path.stem for path in TEMPLATES.glob("*.yaml")))
def test_an_editor_accepts_each_template_and_marks_a_wrong_key(template, tmp_path):
    text = api.init(template, tmp_path / "job.yaml").read_text(encoding="utf-8")
    schema = json.loads((tmp_path / text.splitlines()[0].partition("$schema=")[2]).read_text())
    settings, editor = (
        json.loads(json.dumps(YAML(typ="safe", pure=True).load(text))),
        jsonschema.Draft202012Validator(schema),
    )
    editor.validate(settings | {"cluster": {"workers": [1, 2]}})
    assert not editor.is_valid(settings | {"train": {"stepz": 1}})
