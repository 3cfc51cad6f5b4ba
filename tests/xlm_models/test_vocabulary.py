import unicodedata
from collections import Counter

import pytest
from sentencepiece import SentencePieceProcessor

from tests.xlm_models.helpers import first_lines, in_form
from xlm_models.errors import UserError
from xlm_models.tokenizers.alphabet import count_characters
from xlm_models.tokenizers.learn_unigram import choose_alphabet, learn_unigram

DELICATE = ["می\u200cخواهم", "ශ්\u200dරී ලංකා", "Ẹ̀kọ́ àwọn ọmọ", "हिन्दी की किताबें", "ⵜⴰⵎⴰⵣⵉⵖⵜ"]


def test_letters_and_joiners_survive_even_if_the_sample_misses_them(real_lines):
    characters = {"en": count_characters(real_lines["en"]), "rare": count_characters(DELICATE)}
    tokenizer = learn_unigram(real_lines["en"], characters, 400)
    assert tokenizer.size == 400
    assert [tokenizer.decode(row) for row in tokenizer.encode(DELICATE)] == in_form("NFC", DELICATE)


def test_a_rare_letter_is_kept_beside_tens_of_millions_of_others():
    lines = ["abcdefghi " * 400] * 9000
    tokenizer = learn_unigram(lines, {"a": count_characters(lines[:1]), "b": count_characters(["ⵜⴰ"])}, 40)
    assert tokenizer.ids.unk not in tokenizer.encode(["ⵜⴰ"])[0]


def test_no_line_of_the_text_has_an_unknown(tokenizer, real_lines):
    assert all(tokenizer.ids.unk not in tokenizer.encode_stream(lines) for lines in real_lines.values())


def test_special_tokens_in_the_text_are_text():
    lines = [f"<s> word{i} <pad> <mask> </s> <unk>" for i in range(300)]
    tokenizer = learn_unigram(lines, {"x": count_characters(lines)}, 100)
    [row] = tokenizer.encode(lines[:1])
    assert all(token in tokenizer.ids.words for token in row[1:-1])
    assert tokenizer.decode(row) == lines[0]


def test_decomposed_text_gets_the_same_ids(tokenizer, real_lines):
    lines = real_lines["vi"] + real_lines["ko"] + real_lines["ml"]
    assert tokenizer.encode(in_form("NFD", lines)) == tokenizer.encode(lines)


def test_with_too_many_letters_noise_goes_and_a_small_language_stays():
    noise = Counter(dict.fromkeys(map(chr, range(0x4E00, 0x5000)), 1))
    characters = {"en": Counter({"a": 10**7, "b": 10**7}) + noise, "zgh": Counter("ⵜⴰⵎ")}
    alphabet = choose_alphabet(characters, str, 106, 6)
    assert len(alphabet) == 50
    assert set("abⵜⴰⵎ") < alphabet
    tokenizer = learn_unigram(["ab " + "".join(noise)] * 5, characters, 106)
    assert {c for token in tokenizer.ids.words for c in tokenizer.piece(token)} == alphabet | {"▁"}


def test_the_smallest_size_is_named_and_works():
    lines = ["abcde fghij"] * 10
    with pytest.raises(UserError, match=r"too small for this text's 10 letters.*at least 16"):
        learn_unigram(lines, {"x": count_characters(lines)}, 15)
    assert learn_unigram(lines, {"x": count_characters(lines)}, 16).size == 16


def test_word_by_word_gives_sentencepieces_ids_but_for_ties(tokenizer, real_lines):
    lines = ["", " a  b ", "\u200b", "x¨y \x01 z", *first_lines(real_lines, 200)]
    whole = SentencePieceProcessor(model_proto=tokenizer.files["sentencepiece.model"])
    for line, ours in zip(lines, tokenizer.encode(lines), strict=True):
        theirs = [token + 1 if token else 3 for token in whole.encode(unicodedata.normalize("NFKC", line))]
        assert sorted(ours[1:-1]) == sorted(theirs)
        assert tokenizer.decode(ours) == tokenizer.decode(theirs)
