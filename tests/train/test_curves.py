"""A short loss curve for each recipe, so that no change alters training unnoticed.

After a change that is meant to, `UPDATE_CURVES=1 pytest tests/train/test_curves.py` stores the new ones.
"""

import json
import os
from pathlib import Path

import pytest

from tests.train.helpers import finished, losses

CURVES = Path(__file__).with_name("curves.json")


@pytest.mark.parametrize("recipe", ["xlm-r", "xlm", "modern"])
def test_training_follows_its_stored_curve(small_job, xlm_job, recipe):
    settings = [f"recipe={recipe}", "train={steps: 40, log_every: 4, valid_every: 40}"]
    job = (
        xlm_job("curve-xlm", *settings, "train.objectives={mlm: 1, clm: 1, tlm: 1}")
        if recipe == "xlm"
        else small_job(f"curve-{recipe}", *settings)
    )
    curve, stored = [round(loss, 5) for loss in losses(finished(job)[1]).values()], json.loads(CURVES.read_text())
    if os.environ.get("UPDATE_CURVES"):
        CURVES.write_text(json.dumps(stored := stored | {recipe: curve}, indent=1) + "\n")
    assert curve == pytest.approx(stored[recipe], abs=3e-4)
