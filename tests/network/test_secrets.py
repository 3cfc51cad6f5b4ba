"""No password reaches a message, and other text stays as it is."""

import string
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import make_url

from tests.on_ray.helpers import free_port
from xlm_models.errors import UserError
from xlm_platform import api
from xlm_platform.network.uris import with_escaped_password, without_secrets

PASSWORDS = st.text(string.punctuation + "?'/@#" * 4 + "az09é", min_size=1, max_size=12).filter(
    lambda password: "://" not in password
)
PLACES = [("postgresql", "db:5432/mlflow"), ("mysql+pymysql", "db/x?charset=utf8"), ("s3", "bucket/runs")]
SENTENCES = ["{}", "Cannot open {}: ask me@example.org.", "but is '{}'.", '{{"uri": "{}", "to": "sr@latin"}}']
AWKWARD = ["hun?ter", "hun'ter", "hun/ter", "hun@ter", "hun#ter", 'hun"ter', "hun ter", "123?hun@x/ter"]


@settings(derandomize=True, deadline=None, max_examples=500)
@given(PASSWORDS, st.sampled_from(PLACES), st.sampled_from(["me", "me@server", ""]), st.sampled_from(SENTENCES))
def test_exactly_the_credentials_are_dropped(password, place, user, sentence):
    scheme, rest = place
    written = sentence.format(f"{scheme}://{user}:{password}@{rest}")
    expected = sentence.format(f"{scheme}://{rest}")
    assert without_secrets(f"{written} {written}") == f"{expected} {expected}"


@settings(derandomize=True, deadline=None)
@given(PASSWORDS.filter(lambda password: "%" not in password))
def test_an_escaped_password_reaches_its_client_whole(password):
    database = make_url(with_escaped_password(f"postgresql://me:{password}@db/x"))
    assert (database.password, database.host) == (password, "db")
    server = urlsplit(with_escaped_password(f"https://me:x{password}@mlflow:5000"))
    assert (unquote(server.password), server.hostname) == (f"x{password}", "mlflow")


@pytest.mark.parametrize(
    "uri", ["postgresql://me:p%40ss@db/x", "postgresql://db:5432/x?password=p@ss", "http://host:5000/a@b", "databricks"]
)
def test_what_needs_no_escape_stays(uri):
    assert with_escaped_password(uri) == uri


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://db:5432/x?password=p@s's&ssl=on", "postgresql://db:5432/x?password=&ssl=on"),
        ("is 'https://host/x?X-Amz-Signature=abc'.", "is 'https://host/x?X-Amz-Signature='."),
        ("https://token@host and s3:/key:secret@bucket/job.yaml", "https://host and s3:/bucket/job.yaml"),
    ],
)
def test_other_forms_of_secret_are_dropped(text, expected):
    assert without_secrets(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Write to me@example.org: the password=x is wrong. Why?token=1",
        "Ray at http://127.0.0.1:8265 has no sr@latin, nor has http://[::1]:80, or s3://bucket: ask me@example.org",
        "gs://anonymous@bucket/runs?endpoint_override=127.0.0.1:9&scheme=http",
        "sqlite:////data/a:b@c/mlflow.db and /data/a:b@c",
        "http://127.0.0.1:5000/#/experiments/1/runs?design=a@b&tokens=5",
    ],
)
def test_ordinary_text_stays(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize("unit", ["a", ":", "://", "://a:b ", "?sig", "?a=", "'", " "])
def test_a_long_text_is_no_trap(unit):
    """At this length, a pattern that takes quadratic time would not end."""
    text = "s3://" + unit * (400_000 // len(unit))
    assert without_secrets(text) == text


@pytest.mark.parametrize("password", AWKWARD)
@pytest.mark.parametrize(
    "override",
    ["tracking={}", "tracking.uri=[{}", "{}=1", "{}", "tracking={{uri: {0}, uri: {0}}}", "model=" + "x" * 180 + "{}"],
    ids=lambda override: override[:16],
)
def test_a_mistake_in_a_setting_shows_no_password(override, password):
    with pytest.raises(UserError) as caught:
        api.load_job({"data": {"text": "a"}}, [override.format(f"postgresql://me:{password}@db/x")])
    assert "hun" not in str(caught.value)
    assert "ter@" not in str(caught.value)


@pytest.mark.parametrize("password", AWKWARD)
def test_the_ui_names_a_server_without_its_password(tmp_path, monkeypatch, password):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{password}@127.0.0.1:9")
    addresses = []
    api.ui(tmp_path, free_port(), addresses.append)
    assert addresses == ["http://127.0.0.1:9"]
