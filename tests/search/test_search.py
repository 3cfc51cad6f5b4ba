"""Searches without Ray: the space, fairness, stopping, and the report."""

import csv
import io
import json
import math
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from tests.corpus.helpers import here, parts_of, prepare_files, sentences, write_files
from tests.evaluate.helpers import topic_task
from xlm_models.errors import UserError
from xlm_platform.evaluate import losses
from xlm_platform.finetune.worker import Rank
from xlm_platform.launch.resources import room_for_trials
from xlm_platform.scores.sampling import Sample
from xlm_platform.scores.sampling import parts_of as parts_of_text
from xlm_platform.search.proposals import Proposals, known_points
from xlm_platform.search.ranking import lead_of, ranked, verdict
from xlm_platform.search.records import Scoring, Trial, Trials, falls_behind
from xlm_platform.search.report import PAGE, TABLE, WINNER, report_files
from xlm_platform.search.shared import planned, settle
from xlm_platform.search.space import Space, job_at
from xlm_platform.search.trial import run_trial
from xlm_platform.settings.load import load_job
from xlm_platform.settings.templates import TEMPLATES
from xlm_platform.storage.location import Location
from xlm_platform.train.worker.main import work

CPU = torch.device("cpu")


def searching(space, **search):
    return load_job({"data": {"text": "unused"}, "search": {"space": space, **search}})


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


def searched(job, tmp_path, run=here):
    space, trials = Space.of(job), Trials(Location.of(tmp_path))
    setting = settle(job, space, Location.of(tmp_path), run)

    def train(run, resume, quick):
        return work(run, resume, CPU, quick=quick)

    return setting, [
        run_trial(setting, trials, Trial(point, 0), train, lambda *_: None, Rank(CPU)) for point in space.grid()
    ]


@pytest.fixture
def search_job(small_job, tmp_path):
    return lambda space, *overrides: small_job(
        tmp_path.name, f"search.space={json.dumps(space)}", "evaluate.max_examples=20", *overrides
    )


@pytest.mark.parametrize("equal", ["tokens", "flops"])
def test_trials_get_equal_budgets(search_job, tmp_path, equal):
    _, trials = searched(
        search_job({"train.batch_size": [4, 8], "model.layers": [1, 2]}, f"search.equal={equal}"), tmp_path
    )
    if equal == "tokens":
        assert [trial.steps for trial in trials] == [24, 24, 12, 12]
    else:
        assert [trial.flops for trial in trials] == pytest.approx([trials[-1].flops] * 4, rel=0.03)
        assert trials[0].steps > trials[1].steps


def test_equal_time_gives_a_quicker_model_more_steps(search_job, tmp_path, monkeypatch):
    from xlm_platform.search import trial as trial_module
    from xlm_platform.train.events import Progress

    def train(run, *_):
        yield from (Progress(step, 0, 0, 0, 25_600 / run.config.layers, 0, {}) for step in range(1, 99))

    job = search_job({"model.layers": [1, 4]}, "search={equal: time, trial_seconds: 2}")
    setting = settle(job, Space.of(job), Location.of(tmp_path), here)
    assert [trial_module._steps(setting, Trial(point, 0), train) for point in Space.of(job).grid()] == [200, 50]


def test_a_fixed_total_of_parameters_solves_for_the_width(search_job, tmp_path):
    job = search_job({"vocab.size": [300, 1200]}, "model={width: null, heads: null, parameters: 400000}")
    setting, trials = searched(job, tmp_path)
    assert [trial.parameters for trial in trials] == pytest.approx([400_000] * 2, rel=0.08)
    small, large = (planned(job_at(job, t.params), setting.corpus_at(t.params)).config for t in trials)
    assert small.width > large.width
    with pytest.raises(UserError, match="different vocabularies"):
        searched(load_job(job, ["search.score=loss"]), tmp_path)


def test_a_limit_on_languages_spreads_over_their_sizes_and_nests(tmp_path):
    files = {f"l{number}.txt": sentences(20 + 10 * number, number) for number in range(9)}
    assert [
        list(prepare_files(tmp_path, files, f"data.max_languages={count}")[1].languages) for count in (2, 3, 5)
    ] == [["l0", "l8"], ["l0", "l4", "l8"], ["l0", "l2", "l4", "l6", "l8"]]


def test_all_are_scored_on_one_text_that_none_trains_on(tmp_path):
    write_files(
        tmp_path,
        {
            "small/a.txt": sentences(300),
            "small/b.txt": sentences(250, 1),
            "large/a.txt": sentences(900),
            "large/b.txt": sentences(250, 1),
            "large/c.txt": sentences(99, 2),
        },
    )
    (tmp_path / "job.yaml").write_text(
        "data: {text: small}\nvocab: {size: 100}\nsearch: {space: {data.text: [small, large]}}"
    )
    job = load_job(tmp_path / "job.yaml")
    setting = settle(job, Space.of(job), Location.of(tmp_path / "search"), here)
    assert (setting.scoring.languages, setting.scoring.high, setting.scoring.low) == (["a", "b"], ["a"], ["b"])
    cache = planned(job, corpus := next(iter(setting.corpora.values()))).cache
    valid = set(parts_of(cache, corpus, "a")[1])
    for corpus in setting.corpora.values():
        train, own = parts_of(cache, corpus, "a")
        assert set(own) == valid
        assert not valid & set(train)


def test_faults_fail_alone_with_their_reasons(search_job, tmp_path, monkeypatch):
    faults = [
        {"vocab.size": 50_000},
        {"model.heads": 5},
        {"train.lr": 1e30, "train.clip_norm": 1e30},
        {"model.layers": 1},
        {"model.layers": 2},
    ]
    real = losses._bits_of_spans
    monkeypatch.setattr(
        losses,
        "_bits_of_spans",
        lambda model, *call: real(model, *call) * (math.nan if model.model.config.layers == 1 else 1),
    )
    setting, trials = searched(search_job({"fault": faults}), tmp_path)
    assert [trial.status for trial in trials] == ["failed"] * 4 + ["finished"]
    for trial, reason in zip(trials, ["can fill a vocabulary", "5 heads", "diverged", "is not a number"], strict=False):
        assert reason in trial.reason
        json.dumps(vars(trial), allow_nan=False)
    assert [point.params for point in ranked(trials, setting.scoring)] == [{"fault": faults[-1]}]


def test_a_model_that_never_saw_a_mask_gets_no_bits_per_byte(search_job, tmp_path):
    with pytest.raises(UserError, match="For CLM alone"):
        searched(search_job({"data.alpha": [0.5]}, "recipe=xlm", "train.objectives={clm: 1}"), tmp_path)
    _, trials = searched(search_job({"train.objectives": [{"clm": 1}, {"mlm": 1}]}, "recipe=xlm"), tmp_path)
    assert [trial.status for trial in trials] == ["failed", "finished"]


def test_losses_of_different_objectives_are_not_ranked(search_job, tmp_path):
    for space in ({"train.objectives": [{"clm": 1}, {"mlm": 1}]}, {"train": [{"objectives": {"clm": 1}}, {"seed": 1}]}):
        with pytest.raises(UserError, match="CLM and MLM cannot be ranked"):
            searched(search_job(space, "recipe=xlm", "search.score=loss"), tmp_path)


def test_a_section_as_an_axis_is_the_same_as_its_keys(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "job.yaml").write_text("data: {text: x}\nsearch: {space: {model: [{from: a}, {from: hub/b}]}}")
    job = load_job(tmp_path / "job.yaml")
    origins = [job_at(job, point).model.origin for point in Space.of(job).preparations()]
    assert origins == [str(tmp_path / "a"), "hub/b"]
    with pytest.raises(UserError, match="the same for all trials"):
        Space.of(searching({"train": [{"patience": 1}]}))


def test_a_language_with_too_little_text_is_named_and_does_not_count(tmp_path, capsys):
    write_files(tmp_path / "text", {"a.txt": sentences(400), "b.txt": sentences(300, 1), "fy.txt": sentences(5, 2)})
    job = load_job(searching({"data.alpha": [0, 1]}), [f"data.text={tmp_path}/text", f"storage={tmp_path}/runs"])
    scoring = settle(job, Space.of(job), Location.of(tmp_path / "search"), here).scoring
    assert (scoring.languages, list(scoring.too_little_text)) == (["a", "b"], ["fy"])
    assert f"fy ({scoring.too_little_text['fy']})" in capsys.readouterr().err


def test_a_fault_of_the_cluster_leaves_the_trial_open(search_job, tmp_path):
    def lost(*_):
        raise RuntimeError("the node is gone")

    job, trials = search_job({"data.max_languages": [2, 4]}), Trials(Location.of(tmp_path))
    setting = settle(job, Space.of(job), Location.of(tmp_path), here)
    trial = run_trial(setting, trials, Trial({"data.max_languages": 2}, 0), lost, print, Rank(CPU))
    assert (trial.status, trial.reason) == ("running", "RuntimeError: the node is gone")
    assert [(trial.status, trial.reason) for trial in searched(job, tmp_path)[1]] == [
        ("finished", None),
        ("failed", "The corpus has only 3 languages."),
    ]


@pytest.mark.parametrize("score", ["bits_per_byte", "loss"])
def test_a_trial_that_was_cut_off_after_its_last_save_is_scored_without_training(search_job, tmp_path, score):
    setting, [whole] = searched(search_job({"data.alpha": [0.5]}, f"search.score={score}"), tmp_path)
    trials = Trials(Location.of(tmp_path))
    cut_off = trials.put(Trial(whole.params, 0, planned_steps=whole.steps))
    again = run_trial(setting, trials, cut_off, None, lambda *_: None, Rank(CPU))
    assert (again.status, again.languages) == ("finished", pytest.approx(whole.languages, rel=1e-6))


@pytest.mark.parametrize("score", ["loss", "retrieval", "probe", "task"])
def test_other_scores(search_job, django_bitext, tmp_path, score):
    task = topic_task(tmp_path / "task")
    (tmp_path / "task.yaml").write_text("task: {data: task}\ntrain: {epochs: 1}")
    settings = [
        f"search={{score: {score}, task: {tmp_path}/task.yaml}}",
        f"evaluate={{retrieval: {django_bitext}, probe: {task}}}",
    ]
    _, [trial] = searched(search_job({"data.alpha": [0.5]}, *settings), tmp_path / "trials")
    assert (trial.status, trial.reason) == ("finished", None)
    assert set(trial.languages) == {"loss": {"en", "ru", "sw"}, "retrieval": {"ru", "sw"}}.get(
        score, {"eng_Latn", "swh_Latn"}
    )
    for code, sample in trial.samples.items():
        assert len(sample.parts) == 10
        assert min(sample.parts) <= trial.languages[code] <= max(sample.parts)
    assert trial.samples.keys() == trial.languages.keys()
    assert trial.summary["worst"] == (max if score == "loss" else min)(trial.languages.values())


def test_asha_keeps_the_best_third_and_keeps_a_points_seeds_together(search_job, tmp_path):
    _, trials = searched(search_job({"train.lr": [3e-3, 1e-9, 1e-2]}, "search.asha=true", "train.steps=32"), tmp_path)
    assert [(trial.status, trial.steps) for trial in trials] == [("finished", 32), ("stopped", 4), ("finished", 32)]
    others = [Trial({"x": x}, 0, rungs={1: x}) for x in (1, 2, 3, 4, 5, 6)]
    assert [falls_behind(trial, 1, others, 1) for trial in others] == [False] * 2 + [True] * 4
    assert [falls_behind(trial, 1, others, -1) for trial in others] == [True] * 4 + [False] * 2
    assert not falls_behind(replace(others[3], seed=1), 1, [*others[:3], replace(others[3], status="finished")], 1)
    assert falls_behind(replace(others[0], seed=1), 1, [replace(others[0], status="stopped"), *others[1:]], 1)


@pytest.mark.parametrize(
    ("nodes", "counts", "trials", "expected"),
    [
        ([{"CPU": 8}], [1], 100, (8, 1, False)),
        ([{"CPU": 8}], [1], 2, (2, 4, False)),
        ([{"CPU": 3}, {"CPU": 3}], [1], 3, (3, 1, False)),
        ([{"CPU": 0}, *[{"CPU": 16, "GPU": 4}] * 2], [1, 3, 99], 100, (2, 1, True)),
    ],
)
def test_concurrency_follows_from_the_cluster(nodes, counts, trials, expected):
    room = room_for_trials(searching({}).cluster, nodes, counts, trials)
    assert (room.trials, room.cpus, room.gpu) == expected


EVIL = '=cmd|"<script>alert(1)</script>$x^'
SCORING = Scoring("bits_per_byte", ["en", EVIL], ["en"], [EVIL])


def ended(alpha, *scores):
    languages = [{"en": score - 1, EVIL: score + 1} for score in scores]
    return [
        Trial(
            {"data.alpha": alpha}, seed, "finished", scores[seed], None, SCORING.summary(own), own, {}, 7, 7, 1, 1e9, 3
        )
        for seed, own in enumerate(languages)
    ]


def test_the_verdict_weighs_the_lead_against_seed_noise():
    for trials, words in [
        (
            ended(0.3, 2.0, 2.2) + ended(0.7, 2.2, 2.4),
            "by 0.2000, which is within the noise (±0.6085 at 95%: ±0.6085 from seeds",
        ),
        (ended(0.3, 2.0, 2.02) + ended(0.7, 2.2, 2.22), "more than the noise"),
        (ended(0.3, 2.0) + ended(0.7, 2.2), "With one seed"),
    ]:
        assert words in verdict(trials, SCORING)


def simulated(rng, points, seeds, words, seed_noise, lead=0.0):
    """Points differ by chance alone, but for the first one's `lead`. Chance on a word is the same for all seeds."""
    scoring, trials = Scoring("bits_per_byte", [f"l{number}" for number in range(len(words))], [], []), []
    for point in range(points):
        on_words = [rng.normal(3 - lead * (point == 0), 1, count) for count in words]
        for seed in range(seeds):
            scores = dict(zip(scoring.languages, on_words, strict=True))
            shift = rng.normal(0, seed_noise)
            languages = {code: own.mean() + shift for code, own in scores.items()}
            samples = {
                code: Sample(len(own), [own[part].mean() + shift for part in parts_of_text(len(own))])
                for code, own in scores.items()
            }
            summary = scoring.summary(languages)
            trials.append(
                Trial({"x": point}, seed, "finished", summary["all"], None, summary, languages, samples=samples)
            )
    return trials, scoring


@pytest.mark.parametrize(
    ("points", "seeds", "words", "seed_noise"),
    [
        (2, 2, [200], 0.001),
        (2, 3, [200] * 4, 0.5),
        (2, 2, [200, 200, 50], 0.05),
        (2, 2, [200, 200, 3], 0.001),
        (6, 2, [50], 0.01),
    ],
)
def test_with_no_true_difference_at_most_one_search_in_15_claims_a_lead(points, seeds, words, seed_noise):
    rng = np.random.default_rng(0)
    claims = [lead_of(*simulated(rng, points, seeds, words, seed_noise)).is_clear for _ in range(600)]
    assert np.mean(claims) <= 1 / 15


def test_a_true_lead_is_found_and_one_that_rests_on_one_language_is_called_so():
    rng = np.random.default_rng(0)
    assert np.mean([lead_of(*simulated(rng, 2, 2, [200] * 4, 0.02, lead=0.3)).is_clear for _ in range(100)]) > 0.9
    scoring = Scoring("bits_per_byte", ["de", "en", "fy"], [], [])
    trials = [
        Trial({"x": x}, seed, "finished", 0, None, scoring.summary(languages), languages)
        for x, languages in enumerate([{"de": 3.0, "en": 3.0, "fy": 3.0}, {"de": 3.1, "en": 3.1, "fy": 2.0}])
        for seed in range(2)
    ]
    told = verdict(trials, scoring)
    assert all(
        words in told for words in ["within the noise", "wins in 1 of 3 languages", "Without fy, the order flips"]
    )


def test_the_report_stands_alone_keeps_names_as_text_and_gives_a_job(tmp_path):
    job = load_job(searching({"data.alpha": [0.3, 0.7, 1]}), ["name=a<b>&c"])
    trials = [*ended(0.7, 2.0, 2.1), *ended(0.3, 2.5, 2.6), Trial({"data.alpha": 1}, 0, "failed", reason=EVIL)]
    files, tags, texts = report_files(job, Space.of(job), SCORING, trials), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(files[PAGE].decode())
    assert not {"script", "b"} & {tag for tag, _ in tags}
    assert [own.get("src", own.get("href"))[:5] for _, own in tags if {"src", "href"} & set(own)] == ["data:"] * 3
    assert {EVIL, "a<b>&c", "data.alpha=0.7"} < set(map(str.strip, texts))

    rows = list(csv.DictReader(io.StringIO(files[TABLE].decode("utf-8-sig"))))
    assert (rows[0][f"'{EVIL}"], rows[-1]["reason"]) == ("3.0", f"'{EVIL}")
    (tmp_path / WINNER).write_bytes(files[WINNER])
    best = load_job(tmp_path / WINNER)
    assert (best.name, best.data.alpha, best.train.steps, best.data.text, best.search.space) == (
        "a<b>&c-best",
        0.7,
        7,
        job.data.text,
        {},
    )
