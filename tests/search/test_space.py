"""A search's space, and the trials that are proposed from it."""

from dataclasses import replace

import pytest

from tests.search.helpers import searching
from xlm_models.errors import UserError
from xlm_platform.search.proposals import Proposals, known_points
from xlm_platform.search.records import Trials
from xlm_platform.search.space import Space, job_at
from xlm_platform.settings.load import load_job
from xlm_platform.settings.templates import TEMPLATES
from xlm_platform.storage.location import Location


def proposed(job, folder, score=None):
    trials, found = Trials(Location.of(folder)), []
    proposals = Proposals(Space.of(job), job.search, trials, 1)
    while trial := proposals.next():
        found.append(trials.put(replace(trial, status="finished", score=score(trial.params))) if score else trial)
    return found


def test_a_grid_with_keys_that_move_together_and_seeds(tmp_path):
    together = [{"data.languages": ["en"], "model.width": 64}, {"data.languages": ["en", "no"], "model.width": 128}]
    job = searching({"data.alpha": [0.3, 0.7], "size": together}, seeds=2)
    trials = proposed(job, tmp_path)
    assert [(j.data.alpha, j.data.languages, j.model.width) for j in (job_at(job, t.params) for t in trials[::2])] == [
        (alpha, own["data.languages"], own["model.width"]) for alpha in (0.3, 0.7) for own in together
    ]
    assert [trial.seed for trial in trials] == [0, 1] * 4
    assert Space.of(job).preparations() == [{"size": own} for own in together]


def test_random_points_fill_their_ranges_and_repeat(tmp_path):
    space = {
        "train.lr": {"min": 1e-4, "max": 1e-2, "log": True},
        "data.alpha": {"min": 0, "max": 1},
        "vocab.size": {"min": 1000, "max": 6000},
    }
    points = [trial.params for trial in proposed(searching(space, trials=200), tmp_path)]
    assert 80 < sum(point["train.lr"] < 1e-3 for point in points) < 120
    assert len({point["data.alpha"] for point in points}) > 100
    assert {point["vocab.size"] for point in points} == set(range(1000, 6001, 1000))
    assert [trial.params for trial in proposed(searching(space, trials=5), tmp_path)] == points[:5]
    assert proposed(searching(space, seconds=1e-9), tmp_path) == []


def test_optuna_closes_in_and_goes_on_from_the_records(tmp_path):
    def score(params):
        return abs(params["data.alpha"] - 0.8) + (params["model.size"] != "mini")

    space = {"data.alpha": {"min": 0, "max": 1}, "model.size": ["tiny", "mini", "small"]}
    assert len(proposed(searching(space, method="optuna", trials=15), tmp_path, score)) == 15
    later = proposed(searching(space, method="optuna", trials=30), tmp_path, score)
    assert len(later) == 15
    assert sum(trial.score < 0.3 for trial in later) > 6  # By chance, 2.5 would.


def test_optuna_reaches_every_point_of_a_small_space(tmp_path):
    space = {"model.width": {"min": 128, "max": 300}, "data.alpha": [0.3, 0.7], "model.layers": [1, 2]}
    trials = proposed(searching(space, method="optuna", trials=12), tmp_path, lambda params: params["data.alpha"])
    assert len({trial.point for trial in trials}) == 12
    assert {trial.params["model.width"] for trial in trials} == {128, 192, 256}


def test_only_the_points_that_will_be_tried_are_prepared():
    wide = {"min": 1000, "max": 6000}
    job = searching({"vocab.size": wide, "data.max_bytes": wide, "vocab.sample_bytes": wide}, method="random", trials=4)
    assert len(Space.of(job).preparations(known_points(Space.of(job), job.search))) == 4
    with pytest.raises(UserError, match="in 216 ways"):
        Space.of(job).preparations()


@pytest.mark.parametrize(
    ("space", "search", "message"),
    [
        ({}, {}, "nothing to search"),
        ({"data.alfa": [1]}, {}, "Did you mean data.alpha?"),
        ({"storage": ["a"]}, {}, "the same for all trials"),
        ({"evaluate.max_examples": [1, 2]}, {}, "the same for all trials"),
        ({"data.alpha": {"min": 0, "max": 1}}, {"method": "grid"}, "cannot take a range"),
        ({"train.lr": {"min": 0, "max": 1, "log": True}}, {}, "above 0 if it is log"),
        ({"data.alpha": [1]}, {"score": "retrieval"}, "needs its data in evaluate.retrieval"),
    ],
)
def test_a_mistake_in_the_search_is_explained(tmp_path, space, search, message):
    with pytest.raises(UserError, match=message):
        proposed(searching(space, **search), tmp_path)


@pytest.mark.parametrize(
    "template",
    sorted(path for path in TEMPLATES.glob("study-*.yaml") if "scales" in path.read_text()),
    ids=lambda path: path.stem,
)
def test_every_point_of_every_study_is_a_valid_job_at_both_scales(template):
    paper, small = (load_job(template, overrides) for overrides in ([], ["search.scale=small", "train.steps=5"]))
    assert (paper.recipe, small.recipe, small.train.steps, small.search.seeds) == ("xlm-r", "modern", 5, 2)
    for job in (paper, small):
        assert len({job_at(job, point).model_dump_json() for point in Space.of(job).grid()}) == Space.of(job).size > 1
