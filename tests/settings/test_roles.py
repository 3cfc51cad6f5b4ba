"""Each setting carries its role and its meaning on its field."""

import pytest

from xlm_platform.settings.fields import Count
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.json_schema import editor_schema
from xlm_platform.settings.load import load, load_job
from xlm_platform.settings.pretraining import Job, Train
from xlm_platform.settings.roles import Role, marks_of


@pytest.mark.parametrize("schema", [Job, FinetuneJob])
def test_every_setting_is_fixed_or_free_and_has_a_meaning(schema):
    for key, field in schema.settings().items():
        role = marks_of(field).role
        assert (Role.FIXED in role) != (Role.FREE in role), key
        assert field.description.endswith("."), key
        assert Role.PATH in role or Role.MODEL not in role, key
        assert Role.PREPARES in role or Role.HOLDS_OUT not in role, key


def test_a_new_field_with_no_role_is_an_error():
    class Unmarked(Train):
        patience_of_a_saint: Count = 1

    with pytest.raises(ValueError, match="not enough values"):
        Unmarked.keys_with(Role.FREE)


def test_the_roles_cover_the_keys_that_are_stored():
    assert load_job({"data": {"text": "corpus"}}).flat().keys() == Job.settings().keys()
    task = load(FinetuneJob, {"model": {"from": "a/b"}, "task": {"data": "task"}})
    assert task.flat().keys() == FinetuneJob.settings().keys()


def test_a_key_within_a_setting_has_that_settings_role():
    assert Job.has_role("data.max_bytes.en", Role.PREPARES)
    assert not Job.has_role("data.max_passes", Role.PREPARES)


def test_an_editor_shows_the_meaning():
    steps = editor_schema(Job)["$defs"]["Train"]["properties"]["steps"]
    assert steps["description"] == Job.settings()["train.steps"].description
