"""A run needs only its own storage, checks it before it trusts it, and loses nothing in it as a side effect."""

import gzip
import os
import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

from tests.corpus.helpers import sentences, write_files
from tests.train.helpers import after, final_weights, finished, launch, losses
from xlm_models.errors import UserError
from xlm_platform import api
from xlm_platform.models.holds import holding
from xlm_platform.storage.cache import DamagedData

FILES = {"en.txt": sentences(300), "sw.txt": sentences(100, 1)}


@pytest.fixture
def begun(small_job, tmp_path):
    """Makes the job of a run on its own text and storage, which has stopped at step 6."""
    write_files(tmp_path / "text", FILES)
    own = [f"storage={tmp_path}/runs", f"data={{text: {tmp_path}/text, languages: [en, sw]}}", "vocab.size=80"]

    def job(*overrides):
        return small_job("run", *own, *overrides)

    list(launch(job(), interrupted=after(6))[1])
    return job


def assert_ends_as_an_undisturbed_run(job, expected):
    run, events = finished(job)
    assert list(losses(events)) == list(range(7, 13))
    assert_close(final_weights(run.checkpoints), expected, atol=0, rtol=0)


def undisturbed(begun):
    return final_weights(finished(begun("name=undisturbed"))[0].checkpoints)


@pytest.mark.parametrize("gone", ["text", "text/sw.txt", "runs/prepared/records"])
def test_it_resumes_without_its_raw_text_or_the_caches_records(begun, tmp_path, gone):
    expected = undisturbed(begun)
    (shutil.rmtree if (tmp_path / gone).is_dir() else os.remove)(tmp_path / gone)
    assert_ends_as_an_undisturbed_run(begun(), expected)


def test_the_same_text_elsewhere_or_compressed_is_no_change(begun, tmp_path):
    expected, moved = undisturbed(begun), shutil.move(tmp_path / "text", tmp_path / "moved")
    (moved / "sw.txt.gz").write_bytes(gzip.compress((moved / "sw.txt").read_bytes()))
    (moved / "sw.txt").unlink()
    assert_ends_as_an_undisturbed_run(begun(f"data.text={moved}"), expected)


@pytest.mark.parametrize(
    ("files", "override", "message"),
    [
        ({"sw.txt": [*FILES["sw.txt"], "one more"]}, "name=run", r"sw\.txt has changed"),
        ({"sw.txt": FILES["sw.txt"][::-1]}, "name=run", r"sw\.txt has changed"),
        ({"sw_2.txt": ["one more"]}, "name=run", r"sw_2\.txt is new"),
        ({}, "data.text={text}/en.txt", r"sw\.txt is no longer among"),
    ],
)
def test_other_text_is_refused_by_name_and_the_old_tokens_still_serve(begun, tmp_path, files, override, message):
    expected, override = undisturbed(begun), override.format(text=tmp_path / "text")
    write_files(tmp_path / "text", files)
    tokens = set(tmp_path.glob("runs/prepared/t*/*"))
    with pytest.raises(UserError, match=rf"{message}.*data\.check_text=false"):
        launch(begun(override))
    assert set(tmp_path.glob("runs/prepared/t*/*")) == tokens
    assert_ends_as_an_undisturbed_run(begun(override, "data.check_text=false"), expected)


@pytest.mark.parametrize("kind", ["vocabularies/*/*", "tokens/*", "counts/*"])
def test_a_cut_file_is_made_again_and_without_the_text_it_is_refused_by_name(begun, tmp_path, kind):
    expected = undisturbed(begun)
    for file in tmp_path.glob(f"runs/prepared/{kind}"):
        os.truncate(file, file.stat().st_size // 2)
    shutil.move(tmp_path / "text", tmp_path / "away")
    with pytest.raises(UserError, match=rf"{kind.partition('/')[0]}/.* damaged or missing\. Restore"):
        launch(begun())
    shutil.move(tmp_path / "away", tmp_path / "text")
    assert_ends_as_an_undisturbed_run(begun(), expected)
    assert api.load_model(tmp_path / "runs" / "run").tokenizer.size == 80


def test_a_zeroed_shard_is_not_trained_on(begun, tmp_path):
    for file in tmp_path.glob("runs/prepared/tokens/blocks-*"):
        file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(DamagedData, match="tokens/blocks-"):
        finished(begun())


def test_a_refused_command_leaves_a_damaged_checkpoint_where_it_is(begun, tmp_path):
    last = tmp_path / "runs" / "run" / "checkpoints" / "step-000000006"
    next(last.glob("optimizer*")).unlink()
    before = set(last.iterdir())
    with pytest.raises(UserError, match="does not exist"):
        api.train(begun("evaluate.retrieval=nowhere"))
    assert set(last.iterdir()) == before


def test_a_checkpoint_that_another_command_starts_from_is_not_pruned(begun, tmp_path):
    fourth = tmp_path / "runs" / "run" / "checkpoints" / "step-000000004"
    with holding([str(fourth), "a/hub-name", None]):
        run, _ = finished(begun("train.keep_checkpoints=1"))
        assert [checkpoint.record.step for checkpoint in run.checkpoints.listed()] == [4, 12]
    assert run.prune(12) == [4]


def test_a_branch_resumes_after_the_storage_with_its_parent_was_moved(begun, tmp_path):
    list(launch(begun("name=branch", f"model.from={tmp_path}/runs/run"), interrupted=after(6))[1])
    moved = shutil.move(tmp_path / "runs", tmp_path / "moved")
    with pytest.raises(UserError, match=r"model\.from"):
        launch(begun("name=branch", f"storage={moved}", f"model.from={moved}/other"))
    events = finished(begun("name=branch", f"storage={moved}", f"model.from={moved}/run"))[1]
    assert list(losses(events)) == list(range(7, 13))


def test_clean_keeps_the_only_copy_of_text_that_is_gone(begun, tmp_path):
    shutil.rmtree(tmp_path / "runs" / "run")
    (tmp_path / "text" / "sw.txt").unlink()
    shards = set(Path(tmp_path).glob("runs/prepared/t*/*"))
    cleaned = api.clean(tmp_path / "runs", delete=True)
    assert (cleaned.corpora, [corpus.languages for corpus in cleaned.kept]) == ([], [["en", "sw"]])
    assert "sw.txt is gone" in cleaned.kept[0].kept_because
    assert set(tmp_path.glob("runs/prepared/t*/*")) == shards
    assert len(api.clean(tmp_path / "runs", delete=True, force=True).corpora) == 1
    assert not list(tmp_path.glob("runs/prepared/t*/*"))


def test_clean_keeps_what_a_run_reads_whatever_the_caches_records_say(begun, tmp_path):
    """Two commands that prepare at once each write the records, and the later one's stay."""
    expected = undisturbed(begun)
    shutil.rmtree(tmp_path / "runs" / "prepared" / "records")
    api.prepare(begun("vocab.size=70"))
    assert len(api.clean(tmp_path / "runs", delete=True).corpora) == 1
    shutil.rmtree(tmp_path / "text")
    assert_ends_as_an_undisturbed_run(begun(), expected)
