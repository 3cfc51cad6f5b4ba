import numpy as np
import pytest

from tests.corpus.helpers import parts_of, prepare_files, sentences, tokens_of, write_files
from xlm_models.errors import UserError

EN, ZU, SW = sentences(100), sentences(100, 1, "klmnop"), sentences(100, 2, "qrstuv")
TEXT = {"en.txt": sentences(50, 3), "zu.txt": sentences(50, 4, "klmnop")}
OPUS = {"A.en-zu.en": EN, "A.en-zu.zu": ZU}
TSV = [f"{a}\t{b}" for a, b in zip(EN, ZU, strict=True)]


def prepare(folder, files, *overrides, text=TEXT):
    return prepare_files(folder, text, f"data.parallel={write_files(folder / 'bitext', files)}", *overrides)


def pairs_of(cache, corpus, name):
    """The training pairs and the held-out ones."""
    tokenizer, pair, parts = corpus.vocabulary.tokenizer(cache), corpus.pairs[name], []
    for tokens in (tokens_of(cache, corpus, paths) for paths in (pair.shards, [pair.valid_path])):
        sides = [
            tokenizer.decode(row.tolist())
            for row in np.split(tokens, np.flatnonzero(tokens == tokenizer.ids.eos) + 1)[:-1]
        ]
        parts.append(set(zip(sides[::2], sides[1::2], strict=True)))
    return parts


@pytest.mark.parametrize(
    "files",
    [
        OPUS | {"README": "about", "A.en-zu.ids": "1\n", "LICENSE": "free"},
        {"A.en-zu.en.gz": "\ufeff" + "\r\n".join(EN), "A.en-zu.zu.xz": [*ZU, "", ""]},
        {"A.en-zu.en": "\r".join(EN), "A.en-zu.zu": ZU},
        {"en-zu.tsv": "\r".join(TSV)},
        {"A.en-zu.en": EN[:30], "A.en-zu.zu": ZU[:30], "more/B.zu-en.en": EN[30:], "more/B.zu-en.zu": ZU[30:]},
        {"en-zu.tsv": ["", *(line + "\t" for line in TSV)], "corpus-stats.tsv": "a\tb"},
        {"opus.en-zu-train.en": EN, "opus.en-zu-train.zu": ZU, "opus.en-zu-test.en": SW, "opus.en-zu-test.zu": SW},
        {"WikiMatrix.en-zu.tsv.gz": [f"1.{number}\t{line}" for number, line in enumerate(TSV)]},
    ],
)
def test_each_layout_gives_the_same_pairs(tmp_path, files):
    cache, corpus = prepare(tmp_path, files)
    (train, valid), tally = pairs_of(cache, corpus, "en-zu"), corpus.pairs["en-zu"].tally
    assert train | valid == set(zip(EN, ZU, strict=True))
    assert (tally.lines, tally.held_out_lines, tally.empty, len(train)) == (100, len(valid), 0, 100 - len(valid))
    assert 3 < len(valid) <= 5


def test_codes_with_hyphens_aliases_and_a_language_with_bitext_alone(tmp_path):
    files = {
        "A.zh-Hans-en.zh-Hans": ZU,
        "A.zh-Hans-en.en": EN,
        "B.en-swh_Latn.tsv": [f"{a}\t{b}" for a, b in zip(EN, SW, strict=True)],
    }
    cache, corpus = prepare(tmp_path, files, "data.aliases={swh_Latn: sw}")
    assert (list(corpus.pairs), corpus.codes) == (["en-sw", "zh-Hans-en"], ["en", "sw", "zh-Hans", "zu"])
    assert pairs_of(cache, corpus, "zh-Hans-en")[0] < set(zip(EN, ZU, strict=True))
    assert corpus.pairs["en-sw"].tally.unknown_rate == 0
    assert list(prepare(tmp_path, {}, "data.languages=[en,zh-Hans]")[1].pairs) == ["zh-Hans-en"]


def test_a_source_can_name_its_languages_or_one_of_its_files(tmp_path):
    folder = write_files(tmp_path / "odd", {"mine.txt": TSV, "train.zu": ZU, "train.en": EN} | OPUS)
    for source in [f"{{path: {folder}/{name}, languages: [en, zu]}}" for name in ("mine.txt", "train.zu")] + [
        folder / "A.en-zu.en"
    ]:
        assert prepare_files(tmp_path, TEXT, f"data.parallel=[{source}]")[1].pairs["en-zu"].tally.lines == 100


def test_named_languages_do_not_overrule_a_files_own_name(tmp_path):
    turned = [f"{b}\t{a}" for a, b in zip(EN, ZU, strict=True)]
    folder = write_files(
        tmp_path / "odd", {"x.en-zu.tsv": TSV[:50], "y.zu-en.tsv": turned[50:], "x.en-fr.tsv": ["a\tb"]}
    )
    cache, corpus = prepare_files(tmp_path, TEXT, f"data.parallel={{path: {folder}, languages: [en, zu]}}")
    assert set.union(*pairs_of(cache, corpus, "en-zu")) == set(zip(EN, ZU, strict=True))


def test_a_held_out_sentence_is_found_inside_a_paragraph_and_under_other_quotes(tmp_path):
    paragraphs = [" ".join(f"“{line}.”" for line in EN[start : start + 2]) for start in range(0, 100, 2)]
    files = {"A.en-zu.en": [f'"{line}."' for line in EN], "A.en-zu.zu": ZU}
    cache, corpus = prepare(tmp_path, files, "data.held_out_share=0.1", text={"en.txt": "\n\n".join(paragraphs)})
    texts = [
        " ".join([*own, *(pair[0] for pair in pairs)])
        for own, pairs in zip(parts_of(cache, corpus, "en"), pairs_of(cache, corpus, "en-zu"), strict=True)
    ]
    train, valid = ({line for line in EN if len(line) > 24 and f"{line}." in text} for text in texts)
    assert len(train) > 50
    assert len(valid) > 10
    assert not train & valid


def test_blank_sides_drop_the_pair_and_the_rest_stay_aligned(tmp_path):
    english, zulu = list(EN), list(ZU)
    english[6], zulu[39], english[50] = (
        "",
        "\u00a0",
        english[50].replace(" ", "\u2028", 1).replace(" ", "\r", 1).replace(" ", "\t", 1),
    )
    cache, corpus = prepare(tmp_path, {"A.en-zu.en": english, "A.en-zu.zu": zulu})
    assert set.union(*pairs_of(cache, corpus, "en-zu")) == {(EN[i], ZU[i]) for i in range(100) if i not in (6, 39)}
    assert (corpus.pairs["en-zu"].tally.lines, corpus.pairs["en-zu"].tally.empty) == (98, 2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (OPUS | {"A.en-zu.zu": [*ZU, "more"]}, r"A\.en-zu\.en has 100 lines and .*A\.en-zu\.zu has 101 lines"),
        ({"A.en-zu.en": EN}, r"has no A\.en-zu\.zu beside it"),
        ({"en-zu.tsv": [*TSV[:4], "a\tb\tc"]}, "line 5, has 3 tab-separated columns, not 2"),
        ({"en-zu.tsv": [f"{line}\tmore {line[0]}" for line in TSV]}, "Cannot tell which columns"),
        ({"pairs.tsv": TSV}, "found no bitext"),
        ({"eng-zu.tsv": TSV}, r"data\.aliases=\{eng: en\}"),
        ({"notes.md": "x"}, "found no bitext"),
        ({"A.en-zu.en": ["a", ""], "A.en-zu.zu": ["", "b"]}, "holds no text"),
    ],
)
def test_what_is_not_aligned_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        prepare(tmp_path, files)


def test_nothing_held_out_reaches_training_in_either_direction(tmp_path):
    text = {"en.txt": "\n\n".join(EN), "zu.txt": "\n\n".join(ZU)}
    cache, corpus = prepare(tmp_path, OPUS | {"B.en-sw.en": EN, "B.en-sw.sw": SW}, "data.held_out_share=0.1", text=text)
    parts = [[set(own) for own in parts_of(cache, corpus, code)] for code in corpus.languages]
    parts += [
        [{side for pair in own for side in pair} for own in pairs_of(cache, corpus, name)] for name in corpus.pairs
    ]
    train, valid = (set.union(*own) for own in zip(*parts, strict=True))
    assert not train & valid
    assert all(own[1] for own in parts)
    assert corpus.pairs["en-zu"].tally.dropped_lines > 0 < corpus.languages["zu"].tally.dropped_lines


def test_pairs_that_share_their_english_hold_out_the_same(tmp_path):
    corpus = prepare(tmp_path, OPUS | {"B.ar-en.en": EN, "B.ar-en.ar": SW})[1]
    assert sum(pair.tally.dropped_lines for pair in corpus.pairs.values()) <= 1
