"""A location means the same on a disk, on S3, on S3 with narrow credentials, and on Google Cloud Storage."""

import errno
import io
import pickle
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from torch.testing import assert_close

from tests.corpus.helpers import here
from tests.train.helpers import final_weights, finished, losses
from xlm_models.errors import UserError
from xlm_platform import api
from xlm_platform.storage.lease import Beat, hold_lease
from xlm_platform.storage.location import Location
from xlm_platform.train.planning.inputs import RunInputs

FILES = {"a.txt": b"a", "empty": b"", "run/b.json": b"b", "run/deep/er/c é": b"c", "run-2/d": b"d", "run.e": b"e"}


@pytest.fixture(params=["disk", "s3", "scoped_s3", "gcs"])
def root(request, tmp_path):
    if request.param == "disk":
        return Location.of(tmp_path / "root")
    return Location.of(request.getfixturevalue(request.param)(tmp_path.name))


@pytest.fixture
def filled(root):
    for name, content in FILES.items():
        (root / name).write(content)
    return root


def names(folder):
    return [child.base_name for child in folder.children()]


def contents(folder):
    """Every file below a folder, found by walking it."""
    found = {}
    for child in folder.children():
        if child.is_folder():
            found |= {f"{child.base_name}/{name}": content for name, content in contents(child).items()}
        else:
            found[child.base_name] = child.read()
    return found


def test_files_make_their_folders(filled):
    assert names(filled) == ["a.txt", "empty", "run", "run-2", "run.e"]
    assert contents(filled) == FILES
    assert contents(pickle.loads(pickle.dumps(filled))) == contents(Location.of(filled.name)) == FILES
    kinds = {name: ((filled / name).exists(), (filled / name).is_folder()) for name in ("run/deep", "empty", "ru")}
    assert kinds == {"run/deep": (True, True), "empty": (True, False), "ru": (False, False)}
    assert names(filled / "ru") == names(filled / "a.txt") == []
    assert (filled / "a.txt").info().size == 1


def test_what_is_no_file_is_no_record(filled):
    assert [(filled / name).read_record(Beat) for name in ("nothing", "a.txt/lease.json")] == [None, None]
    with pytest.raises(FileNotFoundError):
        (filled / "nothing").read()


def test_a_folder_that_was_made_exists_and_is_empty(root):
    assert not root.exists()
    for _ in range(2):
        (root / "new/er").make_folder()
    assert (names(root / "new"), (root / "new/er").is_folder(), names(root / "new/er")) == (["er"], True, [])
    (root / "new").remove()
    assert not (root / "new").exists()


def test_removing_takes_all_below_and_nothing_beside(filled):
    for name in ("run", "a.txt", "nothing", "run"):
        (filled / name).remove()
        assert not (filled / name).exists()
    assert contents(filled) == {"empty": b"", "run-2/d": b"d", "run.e": b"e"}


def test_a_folder_or_a_file_moves_whole_and_replaces_nothing(filled):
    (filled / "run").move_to(filled / "aside/run")
    (filled / "a.txt").move_to(filled / "aside/z.txt")
    assert names(filled) == ["aside", "empty", "run-2", "run.e"]
    assert contents(filled / "aside") == {"run/b.json": b"b", "run/deep/er/c é": b"c", "z.txt": b"a"}
    with pytest.raises(FileExistsError):
        (filled / "run-2").move_to(filled / "aside")
    with pytest.raises(FileNotFoundError):
        (filled / "run").move_to(filled / "elsewhere")


def test_a_large_file_is_read_whole_and_in_parts(root):
    content = random.Random(0).randbytes(9 << 20)
    (root / "large").write(content)
    assert (root / "large").read() == content
    with (root / "large").open() as file:
        assert file.read_at(10, 5 << 20) == content[5 << 20 :][:10]


def test_a_lease_that_is_rewritten_while_it_is_read_is_still_ours(root):
    rewrites = [1000]

    def open_and_rewrite(path):
        opened = root.filesystem.open_input_file(path)
        if rewrites:
            lease.beat(rewrites.pop())
        return opened

    with hold_lease(root) as lease:
        racing = replace(root, filesystem=SimpleNamespace(open_input_file=open_and_rewrite))
        assert replace(lease, folder=racing).is_ours()
        assert not rewrites


def test_a_file_that_nfs_lost_while_it_was_read_is_read_again(tmp_path, monkeypatch):
    class Stale(io.BytesIO):
        def read(self):
            raise OSError(errno.ESTALE, "Stale file handle")

    files = [Stale(), io.BytesIO(b"new"), *(Stale() for _ in range(100))]
    monkeypatch.setattr(Location, "open", lambda _: files.pop(0))
    assert Location.of(tmp_path).read() == b"new"
    with pytest.raises(OSError, match="Stale"):
        Location.of(tmp_path).read()


def test_narrow_credentials_reach_the_very_prefix_and_nothing_above(scoped_s3):
    team = Location.of(scoped_s3(""))
    team.make_folder()
    (team / "file").write(b"x")
    (team / "file").move_to(team / "moved")
    assert team.is_folder()
    assert "moved" in names(team)
    (team / "moved").remove()
    assert "moved" not in names(team)
    with pytest.raises(UserError, match=r"Cannot write to s3://bucket/org/other.*ACCESS_DENIED"):
        (team.parent / "other").make_folder()


def test_a_run_on_gcs_resumes_and_clean_spares_its_data(gcs, small_job, django_corpus):
    (Location.of(gcs("text")) / "sw" / "all.txt").write((django_corpus / "sw.txt").read_bytes())
    settings = ["data.languages=[sw]", "vocab.size=300", "train={steps: 2, checkpoint_every: 1, keep_checkpoints: 2}"]
    settings += ["train.valid_tokens=64"]
    places = [f"storage={gcs('runs')}", f"data.text={gcs('text')}"]
    run, _ = finished(small_job("remote", *settings, *places))
    expected, _ = finished(small_job("beside-gcs", *settings))
    assert_close(final_weights(run.checkpoints), final_weights(expected.checkpoints), atol=0, rtol=0)
    RunInputs.of(small_job("unused", *settings, *places, "vocab.size=200")).corpus(here)
    assert [corpus.vocab_size for corpus in api.clean(gcs("runs"), delete=True).corpora] == [200]
    assert list(losses(finished(small_job("remote", *settings, *places, "train.steps=3"))[1])) == [3]
    assert names(run.checkpoints.root) == ["choice.json", "step-000000002", "step-000000003"]


def test_an_untested_scheme_is_refused_as_storage_and_not_as_a_corpus():
    assert api.load_job({"data": {"text": "hdfs://cluster/text"}}).data.text[0].path == "hdfs://cluster/text"
    with pytest.raises(UserError, match=r"storage is hdfs://cluster/runs, but .* s3:// or gs://"):
        api.load_job({"data": {"text": "text"}, "storage": "hdfs://me:secret@cluster/runs"})
    with pytest.raises(UserError, match="storage is mock://runs"):
        api.clean("mock://runs")


def test_a_password_that_needs_escapes_is_not_quoted():
    with pytest.raises(UserError, match=r"^Cannot open s3://bucket/x\. In a password, write"):
        Location.of("s3://key:se?cret@bucket/x")
