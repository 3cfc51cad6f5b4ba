"""The demo's folder and its job."""

import re
from collections.abc import Sequence
from pathlib import Path

from xlm_models.errors import UserError
from xlm_platform.corpus.files.demo_text import write_demo_text
from xlm_platform.output.console import note
from xlm_platform.settings.load import load_job
from xlm_platform.settings.pretraining import Job
from xlm_platform.settings.templates import write_template
from xlm_platform.storage.cache import key_of
from xlm_platform.storage.location import Location

_LONGEST_NAME = 50


def write_demo(folder: Path) -> Path:
    """Write `corpus/<code>.txt` and `job.yaml`, unless they are there. Return the job file."""
    job = folder / "job.yaml"
    if not job.exists():
        if (folder / "corpus").exists():
            raise UserError(f"{folder} has a corpus and no demo job. Choose another folder with --folder.")
        write_demo_text(Location.of(folder / "corpus"))
        write_template("demo", job)
    return job


def demo_job(title: str, overrides: Sequence[str], folder: Path, presets: Sequence[str] = ()) -> Job:
    """Load the demo's job with the demo's own `presets`, and then the user's `overrides`.

    The run is named after the overrides, so that other settings make another run.
    """
    name = re.sub(r"[^\w.]+", "-", " ".join([title, *overrides]))
    if len(name) > _LONGEST_NAME:
        name = name[:_LONGEST_NAME] + key_of(name)[:8]
    job = load_job(write_demo(folder), [f"name={name}", *presets, *overrides])
    note(f"The demo's text and job file are in {folder}. Lay out your own text in the same way.")
    return job
