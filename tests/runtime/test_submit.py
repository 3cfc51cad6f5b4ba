"""What is sent to a cluster, and what is refused before that."""

import pytest

from xlm_models.errors import UserError
from xlm_platform.network.uris import without_secrets
from xlm_platform.runtime.session import Runtime
from xlm_platform.runtime.submit import job_files
from xlm_platform.settings.load import load_job
from xlm_platform.settings.templates import TEMPLATES
from xlm_platform.storage.location import Location


def test_the_job_that_arrives_is_the_resolved_one(tmp_path):
    settings = ["storage=/shared/runs", "search.scale=small", "train.steps=7", "cluster.workers=[1, 2]", "name=中文😀"]
    (tmp_path / "job.yaml").write_text(job_files("tune", TEMPLATES / "study-alpha.yaml", settings)["job.yaml"])
    sent, arrived = (
        job.flat() for job in (load_job(TEMPLATES / "study-alpha.yaml", settings), load_job(tmp_path / "job.yaml"))
    )
    assert {key for key in sent if sent[key] != arrived[key]} == {"search.scale", "search.scales"}


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        ("train", [], "would vanish with the job"),
        ("train", ["storage=s3://key:secret@bucket"], "holds a password"),
        ("train", ["storage=/runs", "tracking.uri=postgresql://me:secret@db/mlflow"], "holds a password"),
        ("train", ["storage=s3://key:a/secret@bucket/runs"], "holds a password"),
        ("train", ["storage=/runs", "tracking.uri=https://secret@mlflow"], "holds a password"),
        ("train", ["storage=/runs", "tracking.uri=postgresql://db/mlflow?password=secret"], "holds a password"),
        ("export", [], "sends one of"),
        ("train", ["storage=/runs", "cluster.workers={min: 3, max: 2}"], "not above its max"),
    ],
)
def test_what_would_be_lost_or_leaked_is_refused(command, overrides, message):
    with pytest.raises(UserError, match=message) as error:
        job_files(command, TEMPLATES / "smoke.yaml", overrides)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    "uri", ["s3://bucket/sr@latin.txt", "http://host:5000/sr@latin", "s3://b/x?endpoint_override=h:9"]
)
def test_a_uri_with_no_secret_stays_whole(uri):
    assert without_secrets(f"{uri} and postgresql://me:p@ss@db/x") == f"{uri} and postgresql://db/x"


def test_a_plain_ray_job_cannot_store_in_its_own_folder():
    with pytest.raises(UserError, match="vanishes with the job"):
        Runtime(Location.of("/tmp/ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1/runs"))
