import random

from tests.corpus.helpers import write_files
from xlm_platform import api

AWKWARD = ['"', '""', ",", ";", "|", "'", "#", "\\", "é", "中文", "NA", "1.0", "\u200c", '"a"', "label"]


def job_on(data, **task):
    return {"model": {"from": "unused"}, "task": {"data": str(data), **task}}


def planned(folder, files, **task):
    return api.plan(job_on(write_files(folder, files), **task))


def table(mark, labels=("good", "bad", "good", "bad"), header="text\tlabel"):
    """The lines of a small table whose texts all hold the mark."""
    return [header, *(f"{mark} line {number}\t{label}" for number, label in enumerate(labels))]


def scored_rows(plan):
    return {code: rows["test"] for code, rows in plan.languages.items() if rows["test"]}


def awkward_text(rng: random.Random, mark: str) -> str:
    """Words among quotes, separators and the like, anywhere in the text."""
    words = [mark, *rng.choices(["mto", "soko", "river", *AWKWARD], k=rng.randint(2, 6))]
    rng.shuffle(words)
    return " ".join(words)
