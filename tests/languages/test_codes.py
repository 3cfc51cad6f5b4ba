"""Language codes of one corpus or benchmark find those of another, by language and script."""

import itertools
import string

import pytest

from xlm_platform.languages import codes
from xlm_platform.languages.codes import absent, base_language, chosen, matching

CORPUS = ["zh-Hans", "zh-Hant", "hi", "hi_rom", "ur", "ur_rom", "my", "my_zaw", "no", "sw", "ko", "ps", "qu", "ar"]
BENCHMARK = ["zho_Hans", "zho_Hant", "yue_Hant", "hin_Deva", "nob_Latn", "nno_Latn", "pes_Arab", "prs_Arab"]
BENCHMARK += ["arb_Arab", "arb_Latn", "arz_Arab", "mya_Mymr", "aka_Latn", "twi_Latn", "nso_Latn", "fuv_Latn"]
DJANGO = ["sr", "sr_Latn", "pt", "pt_BR", "es", "es_MX", "es_AR", "nb", "nn", "en", "en_GB", "zh_Hans", "zh_Hant"]


def pairs(text):
    """`a=b` says that a finds b, and `a=` that it finds nothing."""
    return {code: found or None for code, _, found in (pair.partition("=") for pair in text.split())}


@pytest.mark.parametrize(
    ("among", "expected"),
    [
        (CORPUS, "zho_Hans=zh-Hans cmn=zh-Hans zh=zh-Hans zho-CN=zh-Hans cmn_Hani=zh-Hans yue_Hant="),
        (CORPUS, "zho_Hant=zh-Hant zh-TW=zh-Hant hin_Deva=hi hin=hi hin_Latn=hi_rom hi-Latn=hi_rom"),
        (CORPUS, "urd_Arab=ur urd_Latn=ur_rom mya_Mymr=my nob_Latn=no nb=no nno_Latn= nno= nn="),
        (CORPUS, "swh=sw swa=sw swh_Latn=sw sw_news=sw kor_Hang=ko pbt_Arab=ps quy_Latn=qu ara=ar arz= arb_Latn="),
        (BENCHMARK, "zh-Hans=zho_Hans zh=zho_Hans zh-Hant=zho_Hant hi=hin_Deva hi_rom= my_zaw= no=nob_Latn"),
        (BENCHMARK, "fa=pes_Arab ar=arb_Arab tw=twi_Latn ak=aka_Latn ns=nso_Latn ff=fuv_Latn nn=nno_Latn"),
        (DJANGO, "srp_Cyrl=sr srp=sr srp_Latn=sr_Latn sr@latin=sr_Latn por_Latn=pt pt-BR=pt_BR pt_PT=pt"),
        (DJANGO, "spa=es spa-MX=es_MX es_CO=es no=nb eng=en cmn=zh_Hans"),
        (["zho_Hans", "hi_rom", "nno", "pt_BR"], "zh-Hant= hi= nob= no= por=pt_BR"),
        (["cmn_Hani", "pt_BR", "pt_PT"], "zho_Hans=cmn_Hani zho_Hant=cmn_Hani pt="),
        (["qab_Cyrl", "my notes", "und", "x"], "qab=qab_Cyrl qab_Latn= x=x y= en= und_Latn="),
    ],
)
def test_a_code_finds_its_language_in_its_script(among, expected):
    assert {code: matching(code, among) for code in pairs(expected)} == pairs(expected)


def test_a_choice_takes_no_other_script_and_names_what_is_absent():
    assert chosen(["hi", "zh-Hant"], BENCHMARK) == ["zho_Hant", "hin_Deva"]
    assert chosen(["pt"], ["pt_BR", "es", "pt_PT"]) == ["pt_BR", "pt_PT"]
    assert chosen(["en"], ["en (matched)", "de", "en (mismatched)"]) == ["en (matched)", "en (mismatched)"]
    assert absent(["hi", "hi_rom", "ur"], BENCHMARK) == ["hi_rom", "ur"]
    assert {base_language(code) for code in ("en", "eng", "eng_Latn", "en_GB")} == {"en"}


def test_thousands_among_thousands_take_no_look_at_each_pair(monkeypatch):
    names = ["".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=3)][:2000]
    among = [f"{name}_Cyrl" for name in names]
    looks = itertools.count()
    parse_tag = codes.parse_tag
    monkeypatch.setattr(codes, "parse_tag", lambda code: (next(looks), parse_tag(code))[1])
    missed = [name for name in names if matching(f"{name}-Cyrl", among) != f"{name}_Cyrl"]
    assert all(len(chosen([f"{name}-Cyrl"], among)) > 1 for name in missed)  # Some are two names of one language.
    assert next(looks) < 10 * len(names)
