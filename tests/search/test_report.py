"""A search's verdict, and its report."""

import csv
import io
from html.parser import HTMLParser

import numpy as np
import pytest

from tests.search.helpers import searching
from xlm_platform.scores.sampling import Sample
from xlm_platform.scores.sampling import parts_of as parts_of_text
from xlm_platform.search.ranking import lead_of, verdict
from xlm_platform.search.records import Scoring, Trial
from xlm_platform.search.report import PAGE, TABLE, WINNER, report_files
from xlm_platform.search.space import Space
from xlm_platform.settings.load import load_job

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
