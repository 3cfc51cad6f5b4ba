"""What a language code means: its language, script and region, and how close it is to another code."""

import functools
import re
from dataclasses import dataclass

_ROMANISED = re.compile(r"([_-]rom|@latin)$")  # As CC-100 and gettext write it.
_ZAWGYI = re.compile(r"[_-]zaw$")
_ZAWGYI_SCRIPT = "Qaag"  # Unicode's CLDR calls it so.
# Where corpora and benchmarks name the same text differently, and Unicode's CLDR does not join the two.
_SAME_LANGUAGE = {"no": "nb", "ns": "nso", "pbt": "ps", "quy": "qu", "fuv": "ff"}
_SAME_SCRIPT = {"Kore": "Hang", "Aran": "Arab"}
_HAN_SCRIPTS = ({"Hani", "Hans"}, {"Hani", "Hant"})  # Hani is either kind, and more often the first.


@dataclass(frozen=True)
class Tag:
    """A code taken apart. One that is no language tag is a language of its own."""

    language: str  # zh, also for cmn and zho.
    script: str | None = None  # The one that is written, or else the language's usual one, if that is known.
    region: str | None = None
    variety: str = ""  # All else that tells it from other codes of the language.


@functools.cache
def parse_tag(code: str) -> Tag:
    """Take a code apart. What follows a space is a remark, as in `en (mismatched)`."""
    from langcodes import Language
    from langcodes.data_dicts import ALL_SCRIPTS, LIKELY_SUBTAGS

    name = code.partition(" ")[0]
    if name.lower() == "english":  # It is the default source language, so a folder of that name has to be found.
        name = "en"
    name = _ROMANISED.sub("-Latn", name)
    name = _ZAWGYI.sub(f"-{_ZAWGYI_SCRIPT}", name)
    try:
        written = Language.get(name)
    except ValueError:
        return Tag(code)
    language = written.prefer_macrolanguage().language
    if language is None:
        return Tag(code)
    is_script = written.script in ALL_SCRIPTS or written.script == _ZAWGYI_SCRIPT  # The News of sw_news is none.
    script = written.script if is_script else None
    if script is None and language in LIKELY_SUBTAGS:
        script = Language.make(language, territory=written.territory).maximize().script
    variety = written.update_dict({"script": None, "territory": None}).to_tag()
    script = _SAME_SCRIPT.get(script, script) if script else None
    return Tag(_SAME_LANGUAGE.get(language, language), script, written.territory, variety)


def is_in_common_use(code: str) -> bool:
    """Tell whether Unicode's CLDR describes the language. It has about 1,400 of ISO's 8,000."""
    from langcodes.data_dicts import LIKELY_SUBTAGS

    return parse_tag(code).language in LIKELY_SUBTAGS


def distance(wanted: Tag, other: Tag) -> tuple[int, int, bool] | None:
    """Return how far apart two tags of one language are, or None if their scripts differ. The least is the closest."""
    scripts = {wanted.script, other.script}
    if len(scripts) == 1:
        by_script = 0
    elif None in scripts:
        by_script = 1
    elif scripts in _HAN_SCRIPTS:
        by_script = 1 + _HAN_SCRIPTS.index(scripts)
    else:
        return None
    if wanted.region == other.region:
        by_region = 0
    elif other.region is None:
        by_region = 1
    else:
        by_region = 2
    return by_script, by_region, wanted.variety != other.variety
