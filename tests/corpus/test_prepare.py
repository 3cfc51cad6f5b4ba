import gzip
import os
from collections import Counter

import numpy as np
import pytest

from tests.corpus.helpers import here, parts_of, prepare_files, sentences, tokens_of
from xlm_models.errors import UserError
from xlm_platform.corpus import ingest
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.held_out import hold_out
from xlm_platform.corpus.manifest import read_counts
from xlm_platform.corpus.sources import RawFile
from xlm_platform.corpus.vocabulary import sample_shard, sampling_rates
from xlm_platform.job import Vocab
from xlm_platform.storage import Location

FILES = {"a.txt": sentences(2000), "b.txt": sentences(200, 1, "абвгдежз")}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(ingest, "SHARD_BYTES", 50_000)


def text_of(folder, name, lines):
    (folder / name).write_text("\n".join(lines))
    cache = Cache.under(Location.of(folder))
    return cache, ingest.ingest(cache, RawFile(Location.of(folder / name), name))


def test_every_line_ends_in_one_part_and_the_counts_are_true(tmp_path):
    cache, corpus = prepare_files(tmp_path, FILES, "vocab.size=200")
    language, (train, valid) = corpus.languages["a"], parts_of(cache, corpus, "a")
    assert len(language.shards) > 1
    assert train == [line for line in FILES["a.txt"] if line not in valid]
    assert (language.documents, language.train_lines, language.valid_lines) == (1, len(train), 2000 - len(train))
    assert 80 < len(valid) <= 100
    counts = np.bincount(tokens_of(cache, corpus, language.shards), minlength=200)
    assert (read_counts(cache, language.counts_path, 200) == counts).all()
    assert (language.train_tokens, language.unknown_rate) == (counts.sum(), 0)


def test_the_held_out_text_is_the_same_for_every_vocabulary(tmp_path):
    first, second = (prepare_files(tmp_path, FILES, f"vocab.size={size}") for size in (100, 200))
    assert first[1].digest != second[1].digest
    assert parts_of(*first, "a") == parts_of(*second, "a")


def test_a_file_with_no_documents_is_held_out_evenly_whatever_its_shards(tmp_path, monkeypatch):
    cache, text = text_of(tmp_path, "a", sentences(50_000))
    lines = hold_out(cache, [text], 0.05, 100_000).lines
    assert 99_800 < sum(map(len, lines)) <= 100_000
    numbers = np.array([int(line.split()[0]) for line in lines])
    assert np.bincount(numbers // 12_500).min() > 0.1 * len(lines)
    assert 1500 < 100_000 / (np.diff(numbers) != 1).sum() < 2600  # Bytes in a run of neighbouring lines.

    rows = [row for shard in text.shards for row in ingest.read_shard(cache, shard).to_pylist()]
    assert lines == [row["text"] for row in sorted(rows, key=lambda row: row["piece"])[: len(lines)]]


@pytest.mark.parametrize(("lines", "held_out"), [(40, (1, 2)), (2, (1,)), (1, (0,))])
def test_the_held_out_part_shrinks_to_fit(tmp_path, lines, held_out):
    language = prepare_files(tmp_path, {"a.txt": sentences(300), "b.txt": sentences(lines, 1)})[1].languages["b"]
    assert language.valid_lines in held_out
    assert language.train_lines + language.valid_lines == lines


def test_repeated_text_keeps_most_for_training_and_nothing_leaks(tmp_path):
    cache, corpus = prepare_files(tmp_path, {"a.txt": sentences(100) * 50, "b.txt": sentences(100) + sentences(300, 1)})
    (train_a, valid_a), (train_b, valid_b) = (parts_of(cache, corpus, code) for code in "ab")
    assert len(valid_a) == 5
    assert not set(train_a + train_b) & set(valid_a + valid_b)
    language = corpus.languages["a"]
    assert language.train_lines > 3500
    assert language.train_lines + language.valid_lines + language.dropped_lines == 5000


def test_a_copy_in_other_forms_does_not_leak(tmp_path):
    wide = [line.replace("a", "ａ").replace(" ", "\u00a0 ") for line in sentences(300)]
    cache, corpus = prepare_files(tmp_path, {"a.txt": sentences(300), "b.txt": wide})
    (train_a, valid_a), (train_b, valid_b) = (parts_of(cache, corpus, code) for code in "ab")
    assert train_a == train_b
    assert not set(train_a) & set(valid_a + valid_b)


def test_one_long_line_is_split_and_loses_nothing(tmp_path):
    line = " ".join(sentences(6000))
    cache, corpus = prepare_files(tmp_path, {"a.txt": line}, "vocab.size=100")
    train, valid = parts_of(cache, corpus, "a")
    assert Counter(" ".join(train + valid).split()) == Counter(line.split())
    assert 0.03 < len(valid) / len(train) < 0.06
    assert corpus.languages["a"].train_lines + corpus.languages["a"].valid_lines == 1


def test_the_sample_has_the_temperature_shares(tmp_path):
    texts = {name: text_of(tmp_path, name, sentences(count)) for name, count in [("a", 16_000), ("b", 1000)]}
    shards, cache = {name: text.shards for name, (_, text) in texts.items()}, texts["a"][0]
    rates = sampling_rates(shards, Vocab(alpha=0.5, sample_bytes=500_000))
    drawn = {
        name: [line for shard in own for line in sample_shard(cache, shard, np.empty(0, np.uint64), rates[name]).lines]
        for name, own in shards.items()
    }
    assert len(drawn["a"]) / len(drawn["b"]) == pytest.approx(16**0.5, rel=0.05)
    assert sum(map(len, drawn["a"] + drawn["b"])) == pytest.approx(500_000, rel=0.03)


def test_a_rerun_elsewhere_gives_the_same_bytes(tmp_path):
    packed = {"a.txt.gz": gzip.compress("\r\n".join(FILES["a.txt"]).encode())}
    first = prepare_files(tmp_path / "1", FILES, "vocab.size=200")[1]
    second = prepare_files(tmp_path / "2", FILES | packed, "vocab.size=200")[1]  # With an archive beside its file.
    assert (first.digest, first.vocabulary.digest) == (second.digest, second.vocabulary.digest)


def test_only_what_changed_is_done_again(tmp_path):
    def stages(*overrides, files=None):
        done = {}

        def run(function, items, description):
            done.update({description: len(items)} if items else {})
            return here(function, items, description)

        return prepare_files(tmp_path, files or {}, "vocab.size=200", *overrides, run=run)[1].digest, done

    digest, _ = stages(files=FILES)
    assert stages("data.alpha=1", "train.seq_len=64") == (digest, {})
    os.utime(tmp_path / "text" / "a.txt", (1, 1))
    assert stages() == (digest, {"Reading files": 1})
    assert "Reading files" not in stages("vocab.alpha=0.9")[1]
    edited, done = stages(files={"b.txt": [line.replace("а", "б") for line in FILES["b.txt"]]})  # Of the same size.
    assert edited != digest
    assert (done["Reading files"], done["Holding out validation text"]) == (1, 1)


def test_a_size_that_the_text_cannot_fill(tmp_path):
    most = prepare_files(tmp_path, {"a.txt": sentences(50)})[1].vocabulary.size
    with pytest.raises(UserError, match=f"can fill a vocabulary of {most:,} at most"):
        prepare_files(tmp_path, {}, "vocab.size=5000")
    assert prepare_files(tmp_path, {}, f"vocab.size={most}")[1].vocabulary.size == most


def test_a_language_of_invisible_characters_is_named(tmp_path):
    with pytest.raises(UserError, match="No text is left to train b on"):
        prepare_files(tmp_path, {"a.txt": sentences(50), "b.txt": "\u200b\x01\n"})
