"""Object storage, and cleaning up."""

import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

from tests.corpus.helpers import here
from tests.train.helpers import final_weights, finished, launch, losses
from xlm_models.errors import UserError
from xlm_platform import api
from xlm_platform.search.records import Scoring, Trial
from xlm_platform.search.report import WINNER, report_files
from xlm_platform.search.space import Space
from xlm_platform.settings.resume_rules import fixed_settings
from xlm_platform.storage.lease import Beat, hold_lease
from xlm_platform.storage.location import Location
from xlm_platform.train.planning.inputs import RunInputs


def test_a_corpus_and_a_run_on_s3_give_the_same_bits_as_on_a_disk(small_job, s3, django_corpus):
    for code in ("en", "ru", "sw"):
        (Location.of(s3("corpus")) / f"{code}.txt").write((django_corpus / f"{code}.txt").read_bytes())
    places = [f"storage={s3('runs')}", f"data.text={s3('corpus')}"]
    run, expected = finished(small_job("on-s3", *places))[0], finished(small_job("on-disk"))[0]
    assert_close(final_weights(run.checkpoints), final_weights(expected.checkpoints), atol=0, rtol=0)
    assert list(losses(finished(small_job("on-s3", *places, "train.steps=14"))[1])) == [13, 14]
    assert [checkpoint.record.step for checkpoint in run.checkpoints.listed()] == [8, 12, 14]
    assert api.load_model(run.folder.name).embed(["Habari"]).shape == (1, 32)
    assert api.clean(s3("runs")).files == 0


def test_clean_removes_only_what_no_run_uses_and_only_when_told(small_job, tmp_path):
    def files():
        return {path for path in (tmp_path / "prepared").rglob("*") if path.is_file() and path.name != ".lock"}

    def nothing_to_do(_, items, __):
        assert not items
        return iter(())

    finished(job := small_job("kept", f"storage={tmp_path}"))
    needed = files()
    assert api.clean(tmp_path).files == 0
    other = small_job("other", f"storage={tmp_path}", "data.languages=[en,de]", "vocab.size=500")
    digest, before = RunInputs.of(other).corpus(here).digest, files()
    listed = api.clean(tmp_path)
    assert [(corpus.languages, corpus.vocab_size) for corpus in listed.corpora] == [(["de", "en"], 500)]
    assert files() == before
    with hold_lease(Location.of(tmp_path) / "other"), pytest.raises(UserError, match="at work"):
        api.clean(tmp_path, delete=True)

    api.clean(tmp_path, delete=True)
    assert {path for path in files() if "records" not in path.parts} == {p for p in needed if "records" not in p.parts}
    assert needed <= files()
    RunInputs.of(job).corpus(nothing_to_do)
    assert list(losses(finished(small_job("kept", f"storage={tmp_path}", "train.steps=13"))[1])) == [13]
    assert launch(other)[0].corpus.digest == digest
    shutil.rmtree(tmp_path / "kept")
    assert len(api.clean(tmp_path).corpora) == 1


def test_no_password_is_stored(small_job):
    secret = ["vocab.from=s3://key:secret@bucket/v", "tracking.uri=http://me:secret@127.0.0.1"]
    job = small_job("secret", *secret, "search.space={data.alpha: [1]}")
    trial = Trial({"data.alpha": 1}, 0, "finished", 1, None, {"all": 1}, {"en": 1}, {}, 1, 1, 1, 1, 1)
    best = report_files(job, Space.of(job), Scoring("loss", ["en"], [], []), [trial])[WINNER].decode()
    assert ":secret" not in f"{fixed_settings(job)}{best}"
    assert "s3://bucket/v" in best


def test_the_smoke_job_brings_its_own_text(tmp_path):
    job = api.init("smoke", Path(tmp_path, "job.yaml"))
    assert api.prepare(job).languages.keys() == {"en", "ru", "sw"}
    assert [path.name for path in (tmp_path / "runs" / "logs").iterdir() if path.is_dir()] == []


@pytest.mark.parametrize(("before", "after"), [(9, 10), (10**9, 1)])
def test_a_record_that_is_replaced_while_it_is_read_is_not_taken_for_damaged(s3, monkeypatch, before, after):
    def open_and_replace(location):
        monkeypatch.undo()
        opened = location.open()
        location.write_record(Beat("owner", after))
        return opened

    (file := Location.of(s3(f"replaced-{before}.json"))).write_record(Beat("owner", before))
    monkeypatch.setattr(Location, "open", open_and_replace)
    assert file.read_record(Beat).number == after
    file.write(b'{"version": 1, "own')
    with pytest.raises(UserError, match="damaged"):
        file.read_record(Beat)
