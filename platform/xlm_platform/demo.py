"""The demo's text and job: Django's translation catalogues (BSD licence), read from the installed package."""

import importlib.util
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xlm_models.errors import UserError
from xlm_models.inference import Candidate, Pretrained
from xlm_models.tokenizers.unigram import MASK
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.jobfile import write_template

_MOST_MASKS = 100
_SHOWN = ("en", "de", "es", "ru", "el", "ar", "ja", "zh_Hans")


@dataclass(frozen=True)
class FilledMask:
    language: str
    text: str
    truth: str
    guesses: list[str]


def write_demo(folder: Path) -> Path:
    """Write `corpus/<code>.txt` and `job.yaml`, unless they are there. Returns the job file."""
    job = folder / "job.yaml"
    if not job.exists():
        documents = _django_messages()
        if (folder / "corpus").exists():
            raise UserError(f"{folder} has a corpus and no demo job. Choose another folder with --folder.")
        (folder / "corpus").mkdir(parents=True)
        for code, own in documents.items():
            (folder / "corpus" / f"{code}.txt").write_text("\n\n".join(own) + "\n", encoding="utf-8")
        write_template("demo", job)
    return job


def _django_messages() -> dict[str, list[str]]:
    """Each language's documents: one message each, with a line for each of its plural forms."""
    django = importlib.util.find_spec("django")
    if not (django and django.origin and importlib.util.find_spec("polib")):
        raise UserError(
            "The demo reads its text from Django. Install the `demo` extra, or run: pip install django polib"
        )
    import polib

    documents: dict[str, dict[str, None]] = defaultdict(dict)
    for path in sorted(Path(django.origin).parent.glob("**/locale/*/LC_MESSAGES/*.po")):
        code = path.parents[1].name
        for entry in polib.pofile(str(path)):
            if code == "en":
                forms = [entry.msgid, entry.msgid_plural]
            else:
                forms = [entry.msgstr, *entry.msgstr_plural.values()] if entry.translated() else []
            if lines := dict.fromkeys(" ".join(form.split()) for form in forms if form.strip()):
                documents[code]["\n".join(lines)] = None
    return {code: list(own) for code, own in documents.items()}


def fill_held_out(model: Pretrained, cache: Cache, corpus: Corpus) -> Iterator[FilledMask]:
    """In a few languages, mask each long piece of the held-out text in turn, and show where the model is surest."""
    for code in (code for code in _SHOWN if code in corpus.languages):
        tokens = np.frombuffer(cache.read(corpus.languages[code].valid_path), corpus.vocabulary.dtype).tolist()
        pieces = [model.tokenizer.piece(token) for token in tokens]
        places = [place for place in range(len(pieces)) if _is_prose(pieces, place)]
        guesses = {place: _guess(model, tokens, place) for place in places[:_MOST_MASKS]}
        words = [place for place, own in guesses.items() if own[0].text.isalpha()]
        if not guesses:
            continue
        place = max(words or guesses, key=lambda one: guesses[one][0].probability)
        shown = [guess.text or "▁" for guess in guesses[place]]
        yield FilledMask(code, _masked_line(pieces, place), pieces[place].lstrip("▁"), shown)


def _masked_line(pieces: list[str], place: int) -> str:
    mask = "▁" + MASK if pieces[place].startswith("▁") else MASK
    near = "".join([*pieces[max(0, place - 16) : place], mask, *pieces[place + 1 : place + 16]])
    return next(line for line in near.split("</s>") if MASK in line).replace("▁", " ").strip()


def _is_prose(pieces: list[str], place: int) -> bool:
    """A piece of two letters or more, away from placeholders and markup, which are the same in every language."""
    letters = pieces[place].lstrip("▁")
    return len(letters) > 1 and letters.isalpha() and not set("%_/") & set(_masked_line(pieces, place))


def _guess(model: Pretrained, tokens: list[int], place: int) -> list[Candidate]:
    """From a whole row around the place, as in training."""
    ids, reach = model.tokenizer.ids, (model.model.config.max_len - 2) // 2
    before, after = tokens[max(0, place - reach) : place], tokens[place + 1 : place + 1 + reach]
    return model.fill_tokens([ids.bos, *before, ids.mask, *after], 3)[0]
