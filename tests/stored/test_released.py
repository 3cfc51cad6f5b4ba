"""What each released format stored opens whole, in another place than where it was written."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.stored.make import TEXT
from tests.train.helpers import finished, losses
from xlm_platform import api
from xlm_platform.storage.location import FORMAT_VERSION
from xlm_platform.train.events import Validated


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path_factory):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("stored"), filter="data")
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", ["xlm-r", "modern", "xlm"])
def test_a_run_predicts_the_same_and_resumes_on_its_prepared_data_to_the_same_loss(stored, name):
    folder, expected = stored
    guesses = api.load_model(folder / "runs" / name).fill_mask(TEXT, lang="en")[0]
    assert {str(one.token): one.probability for one in guesses} == pytest.approx(expected[name]["guesses"], rel=1e-4)

    bulk = {path for kind in ("text", "tokens", "vocabularies") for path in folder.glob(f"runs/prepared/{kind}/*")}
    shutil.copytree(folder / "runs" / name, folder / "runs" / f"{name}-cut", ignore=shutil.ignore_patterns("*0004"))
    _, events = finished(api.load_job(folder / f"{name}.yaml", [f"name={name}-cut"]))
    [last] = (event.scores["mlm"]["sw"].loss for event in events if isinstance(event, Validated))
    assert list(losses(events)) == [3, 4]
    assert last == pytest.approx(expected[name]["loss"], rel=1e-4)
    assert {path for kind in ("tokens", "vocabularies") for path in folder.glob(f"runs/prepared/{kind}/*")} < bulk


def test_a_search_and_a_fine_tuning_report_again_with_nothing_run(stored):
    folder, expected = stored
    for name in ("search", "task-search"):
        assert [trial.score for trial in api.tune(folder / f"{name}.yaml").trials] == expected[name]
    assert api.finetune(folder / "task.yaml").languages == expected["task"]
    assert api.load_model(folder / "runs" / "task").model.config.task.labels == ("False", "True")
    assert not list(folder.glob("runs/logs/ray-*"))
    assert api.clean(folder / "runs").corpora == []
