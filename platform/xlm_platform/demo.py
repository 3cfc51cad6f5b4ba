"""The demo's text and job: Django's translation catalogues (BSD licence), read from the installed package."""

import importlib.util
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xlm_models.errors import UserError
from xlm_models.inference import Pretrained
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.manifest import Corpus, read_counts
from xlm_platform.jobfile import write_template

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
    """In each of a few languages, hide the commonest long piece that occurs in a short held-out line."""
    tokenizer, ids = model.tokenizer, corpus.vocabulary.ids
    for code in (code for code in _SHOWN if code in corpus.languages):
        language = corpus.languages[code]
        counts = read_counts(cache, language.counts_path, corpus.vocabulary.size)
        stream = np.frombuffer(cache.read(language.valid_path), corpus.vocabulary.dtype)
        rows = [[ids.bos, *line.tolist()] for line in np.split(stream, np.flatnonzero(stream == ids.eos) + 1)]
        short = [row for row in rows if 8 <= len(row) <= min(40, model.model.config.max_len)]
        # Six bytes are three Cyrillic letters or two Chinese ones, and more than most Latin suffixes have.
        words = [
            (counts[token], row, place)
            for row in short
            for place, token in enumerate(row)
            if (piece := tokenizer.piece(token)).lstrip("▁").isalpha() and len(piece.encode()) >= 6
        ]
        if words:
            _, row, place = max(words)
            truth, row[place] = tokenizer.piece(row[place]), ids.mask
            text = tokenizer.decode(row).replace("<mask>", " <mask>" if truth.startswith("▁") else "<mask>").strip()
            yield FilledMask(code, text, truth.lstrip("▁"), [guess.text for guess in model.fill_tokens(row, 3)[0]])
