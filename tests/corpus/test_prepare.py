import gzip
import json
import os
from collections import Counter

import numpy as np
import pytest

from tests.corpus.helpers import here, ingested, parts_of, prepare_files, sentences, tokens_of, write_files
from xlm_models.errors import UserError
from xlm_platform.corpus.held_out import Barred, hold_out
from xlm_platform.corpus.ingest import bundles, one_file
from xlm_platform.corpus.ingest.gather import Gathered
from xlm_platform.corpus.manifest import read_counts
from xlm_platform.corpus.text_shards import read_shard
from xlm_platform.corpus.vocabulary import sample_shard, sampling_rates
from xlm_platform.settings.data import Vocab
from xlm_platform.storage import lines as formats

FILES = {"a.txt": sentences(2000), "b.txt": sentences(200, 1, "абвгдежз")}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(one_file, "SHARD_BYTES", 50_000)


def text_of(folder, name, lines):
    return ingested(folder, lines, name)[:2]


def test_every_line_ends_in_one_part_and_the_counts_are_true(tmp_path):
    cache, corpus = prepare_files(tmp_path, FILES, "vocab.size=200")
    language = corpus.languages["a"]
    train, valid = parts_of(cache, corpus, "a")
    assert len(language.shards) > 1
    assert train == [line for line in FILES["a.txt"] if line not in valid]
    assert (language.tally.documents, language.train_lines, language.tally.held_out_lines) == (
        1,
        len(train),
        2000 - len(train),
    )
    assert 80 < len(valid) <= 100
    counts = np.bincount(tokens_of(cache, corpus, language.shards), minlength=200)
    assert (read_counts(cache, 200, language.counts_path) == counts).all()
    assert (language.train_tokens, language.tally.unknown_rate) == (counts.sum(), 0)


def test_the_held_out_text_is_the_same_for_every_vocabulary(tmp_path):
    first, second = (prepare_files(tmp_path, FILES, f"vocab.size={size}") for size in (100, 200))
    assert first[1].digest != second[1].digest
    assert parts_of(*first, "a") == parts_of(*second, "a")


def test_a_file_with_no_documents_is_held_out_evenly_whatever_its_shards(tmp_path, monkeypatch):
    cache, text = text_of(tmp_path, "a", sentences(50_000))
    lines = hold_out(cache, text, 0.05, 100_000).lines
    assert 99_800 < sum(map(len, lines)) <= 100_000
    numbers = np.array([int(line.split()[0]) for line in lines])
    assert np.bincount(numbers // 12_500).min() > 0.1 * len(lines)
    assert 1500 < 100_000 / (np.diff(numbers) != 1).sum() < 2600  # Bytes in a run of neighbouring lines.

    rows = [row for shard in text.shards for row in read_shard(cache, shard.path).to_pylist()]
    assert lines == [row["text"] for row in sorted(rows, key=lambda row: row["piece"])[: len(lines)]]


@pytest.mark.parametrize(("lines", "held_out"), [(40, (1, 2)), (2, (1,)), (1, (0,))])
def test_the_held_out_part_shrinks_to_fit(tmp_path, lines, held_out):
    language = prepare_files(tmp_path, {"a.txt": sentences(300), "b.txt": sentences(lines, 1)})[1].languages["b"]
    assert language.tally.held_out_lines in held_out
    assert language.train_lines + language.tally.held_out_lines == lines


def test_repeated_text_keeps_most_for_training_and_nothing_leaks(tmp_path):
    cache, corpus = prepare_files(tmp_path, {"a.txt": sentences(100) * 50, "b.txt": sentences(100) + sentences(300, 1)})
    (train_a, valid_a), (train_b, valid_b) = (parts_of(cache, corpus, code) for code in "ab")
    assert len(valid_a) == 5
    assert not set(train_a + train_b) & set(valid_a + valid_b)
    language = corpus.languages["a"]
    assert language.train_lines > 3500
    assert language.train_lines + language.tally.held_out_lines + language.tally.dropped_lines == 5000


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
    assert corpus.languages["a"].train_lines + corpus.languages["a"].tally.held_out_lines == 1


def test_the_sample_has_the_temperature_shares(tmp_path):
    cache, large = text_of(tmp_path, "a", sentences(16_000))
    _, small = text_of(tmp_path, "b", sentences(1000))
    texts = {"a": large, "b": small}
    gathered = {(name,): Gathered(name, text, 0) for name, text in texts.items()}
    rates = sampling_rates(gathered, Vocab(alpha=0.5, sample_bytes=500_000))
    nothing_barred = Barred(np.empty(0, np.uint64))
    drawn = {"a": [], "b": []}
    for name, text in texts.items():
        for shard in text.shards:
            [sample] = sample_shard(cache, shard, nothing_barred, [rates[name]], 1.0, "unigram")
            drawn[name] += sample.lines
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

        def counting_map(function, items, stage):
            if items:
                done[stage.description] = len(items)
            return here(function, items, stage)

        return prepare_files(tmp_path, files or {}, "vocab.size=200", *overrides, run=counting_map)[1].digest, done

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


def test_languages_with_nothing_to_train_on_are_named_and_the_rest_go_on(tmp_path, capsys):
    write_files(tmp_path / "valid", {"a.txt": ["held out elsewhere"]})
    files = {"a.txt": sentences(50), "b.txt": "\u200b\x01\n", "c.txt": ["held out elsewhere"]}
    cache, corpus = prepare_files(tmp_path, files, f"data.valid={tmp_path}/valid")
    assert (list(corpus.languages), corpus.left_out) == (["a"], ["b", "c"])
    assert "No text is left to train b, c on" in capsys.readouterr().err
    with pytest.raises(UserError, match="No text is left to train b on"):
        prepare_files(tmp_path, {}, "data.languages=b", f"vocab.from={cache.root / corpus.vocabulary.folder}")


def test_a_file_replaced_by_one_of_the_same_size_and_time_is_noticed(tmp_path):
    digests = []
    for letters in ("abc", "xyz"):
        write_files(tmp_path / "text", {"a.txt": sentences(50, 0, letters)})
        os.utime(tmp_path / "text" / "a.txt", (1, 1))
        digests.append(prepare_files(tmp_path, {})[1].digest)
    assert digests[0] != digests[1]


@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_small_files_share_shards_and_count_once_whatever_their_names(tmp_path, suffix):
    def files(names, lines):
        texts = lines if suffix == "txt" else [json.dumps({"text": line}) for line in lines]
        return {f"aa/{name}.{suffix}": text for name, text in zip(names, texts, strict=True)}

    lines = sentences(400)
    cache, corpus = prepare_files(tmp_path / "1", files(range(400), lines), "vocab.size=100")
    assert sorted(line for part in parts_of(cache, corpus, "aa") for line in part) == sorted(lines)
    assert corpus.languages["aa"].tally.documents == 400
    assert len(cache.sizes()) < 30
    renamed_and_doubled = files(range(1000, 1800), lines[::-1] * 2)
    assert prepare_files(tmp_path / "2", renamed_and_doubled, "vocab.size=100")[1].digest == corpus.digest


def test_one_more_small_file_changes_one_bundle(tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "_BUNDLE_BYTES", 100_000)
    write_files(tmp_path / "valid", {"aa.txt": ["a b c"]})
    files = {f"aa/{n}.txt": line for n, line in enumerate(sentences(400))}
    valid = f"data.valid={tmp_path}/valid"
    cache, first = prepare_files(tmp_path, files, valid, "vocab.size=100")
    pinned = f"vocab.from={cache.root / first.vocabulary.folder}"
    second = prepare_files(tmp_path, {"aa/new.txt": "one more"}, valid, pinned)[1]
    before, after = (set(corpus.languages["aa"].shards) for corpus in (first, second))
    assert len(before) > 8
    assert len(after - before) == 1


def test_an_interrupted_reading_keeps_its_shards_and_ends_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK_BYTES", 7000)
    content = "\n\n".join("\n".join(sentences(7, seed)) for seed in range(700))
    _, expected, _ = ingested(tmp_path / "whole", content)
    write = one_file.write_shard
    written = []

    def interrupted(*call):
        if len(written) == 3:
            written.append(None)
            raise KeyboardInterrupt
        written.append(write(*call))
        return written[-1]

    monkeypatch.setattr(one_file, "write_shard", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare_files(tmp_path, {"a.txt": content})
    assert prepare_files(tmp_path, {})[1].languages["a"].tally.documents == 700
    assert [text.shards[0].digest for text in written if text] == [shard.digest for shard in expected.shards]
    assert len(expected.shards) > 4


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_adding_a_language_under_a_pinned_vocabulary_leaves_the_others_alone(tmp_path, kind):
    cache, first = prepare_files(tmp_path, FILES, "vocab.size=200", f"vocab.kind={kind}")
    pinned = f"vocab.from={cache.root / first.vocabulary.folder}"
    second = prepare_files(tmp_path, {"c.txt": sentences(50, 5)}, pinned)[1]
    assert second.vocabulary == first.vocabulary
    assert [second.languages[code].shards for code in "ab"] == [first.languages[code].shards for code in "ab"]
    with pytest.raises(UserError, match=r"vocab\.size is 300, but vocab\.from has 200"):
        prepare_files(tmp_path, {}, pinned, "vocab.size=300")


def test_a_second_vocabulary_of_the_same_size_meets_no_old_tokens(tmp_path):
    one, other = (prepare_files(tmp_path, FILES, "vocab.size=200", f"vocab.alpha={alpha}") for alpha in (0, 1))
    assert one[1].vocabulary.digest != other[1].vocabulary.digest
    for cache, corpus in (one, other):
        (tmp_path / "pinned.model").write_bytes(corpus.vocabulary.read(cache)["sentencepiece.model"])
        assert prepare_files(tmp_path, {}, f"vocab.from={tmp_path}/pinned.model")[1].digest == corpus.digest
    with pytest.raises(UserError, match="not a SentencePiece unigram model"):
        prepare_files(tmp_path, {}, f"vocab.from={tmp_path}/text/a.txt")


def test_a_users_own_codes(tmp_path):
    (tmp_path / "codes").write_text("\ufeff#version: 0.2\r\na b\r\nab c</w>\r\n")
    cache, corpus = prepare_files(tmp_path, FILES, f"vocab.codes={tmp_path}/codes")
    tokenizer = corpus.vocabulary.tokenizer(cache)
    assert [tokenizer.piece(token) for token in tokenizer.encode(["abc abd"])[0][1:-1]] == ["abc", "ab@@", "d"]
    (tmp_path / "codes").write_text("a b 2\na b 1\n")
    with pytest.raises(UserError, match="line 2, makes ab"):
        prepare_files(tmp_path, {}, f"vocab.codes={tmp_path}/codes")


def test_a_users_own_validation_text_is_all_kept_from_training(tmp_path):
    given = FILES["a.txt"][:100] + sentences(100, 7)
    write_files(tmp_path / "text" / "mine", {"a.txt": given})
    cache, corpus = prepare_files(tmp_path, FILES, f"data.valid={tmp_path}/text/mine")
    train, valid = parts_of(cache, corpus, "a")
    assert (train, sorted(valid)) == (FILES["a.txt"][100:], sorted(given))
    assert corpus.languages["a"].tally.dropped_lines == 100
    assert corpus.languages["b"].tally.held_out_lines > 0
    assert (
        parts_of(*prepare_files(tmp_path, {}, f"data.valid={tmp_path}/text/mine", "data.held_out_bytes=500"), "a")[0]
        == train
    )


def test_a_cap_holds_for_many_small_files(tmp_path):
    files = {f"aa/{number}.txt": sentences(20, number) for number in range(100)}
    assert prepare_files(tmp_path, files, "data.max_bytes=2500")[1].languages["aa"].train_lines == pytest.approx(
        2500 / 45, rel=0.25
    )


def test_a_cap_takes_a_fair_part_and_a_larger_cap_holds_it(tmp_path):
    files = {"a.txt": "\n\n".join(FILES["a.txt"]), "b.txt": FILES["b.txt"]}
    (small, valid), (large, _), (whole, same) = (
        parts_of(*prepare_files(tmp_path, files, f"data.max_bytes={{a: {cap}}}"), "a")
        for cap in (10_000, 30_000, 10**9)
    )
    assert sum(map(len, small)) == pytest.approx(10_000, rel=0.02)
    assert set(small) < set(large) < set(whole)
    assert valid == same
    assert np.bincount([int(line.split()[0]) // 500 for line in small]).min() > 0.15 * len(small)
    tally = prepare_files(tmp_path, {}, "data.max_bytes=10000")[1].languages["a"].tally
    assert tally.lines + tally.over_limit == 2000


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_tiny_language_keeps_its_letters_and_marks_and_control_words_are_text(tmp_path, kind):
    marked = ["می\u200cخواهم", "ශ්\u200dරී", "ọ̀rọ̀", "हिन्दी", "< s > < pad > < mask >".replace(" ", " " * (kind == "bpe"))]
    files = {"sw.txt": sentences(20_000), "zgh.txt": sentences(30, 1, "ⴰⴱⴳⴷⴹⴻⴼⴽⵀⵃⵄⵅⵇⵉⵊⵍⵎⵏⵓⵔ"), "x.txt": marked}
    cache, corpus = prepare_files(
        tmp_path, files, f"vocab.kind={kind}", "vocab.size=300", "vocab.alpha=1", "vocab.sample_bytes=5000"
    )
    assert [language.tally.unknown_rate for language in corpus.languages.values()] == [0, 0, 0]
    for code in ("x", "zgh"):
        assert sorted(line for part in parts_of(cache, corpus, code) for line in part) == sorted(files[f"{code}.txt"])
    tally = corpus.languages["x"].tally
    assert tally.tokens_per_character == (tally.tokens - 5) / len("".join(marked))
    with pytest.raises(UserError, match="too small for this text's"):
        prepare_files(tmp_path, {}, f"vocab.kind={kind}", "vocab.size=40")
