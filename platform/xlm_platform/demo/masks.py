"""The masks that the demo fills, to show what its model has learned."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from xlm_models.inference import Candidate, Pretrained
from xlm_models.tokenizers import MASK, Tokenizer
from xlm_platform.corpus.manifest import read_tokens
from xlm_platform.corpus.provenance import SourcedCorpus
from xlm_platform.settings.pretraining import Job
from xlm_platform.storage.cache import Cache
from xlm_platform.storage.layout import CORPUS

_MOST_MASKS = 100
_SHOWN = ("en", "de", "es", "ru", "el", "ar", "ja", "zh_Hans")


@dataclass(frozen=True)
class FilledMask:
    language: str
    text: str
    truth: str
    guesses: list[str]


def fill_held_out(model: Pretrained, job: Job) -> Iterator[FilledMask]:
    """In a few languages, mask each long piece of the held-out text in turn, and show where the model is surest."""
    tokenizer, cache = model.tokenizer, Cache.under(job.root)
    pinned = (job.folder / CORPUS).read_record(SourcedCorpus)
    assert pinned is not None
    corpus = pinned.corpus
    for code in (code for code in _SHOWN if code in corpus.languages and not model.model.config.causal):
        tokens = read_tokens(cache, corpus.languages[code].valid_path, corpus.vocabulary).tolist()
        places = [place for place in range(len(tokens)) if _is_prose(tokenizer, tokens, place)]
        guesses = {place: _guess(model, tokens, place, code) for place in places[:_MOST_MASKS]}
        words = [place for place, own in guesses.items() if own[0].text.isalpha()]
        if not guesses:
            continue
        place = max(words or guesses, key=lambda one: guesses[one][0].probability)
        shown = [guess.shown for guess in guesses[place]]
        yield FilledMask(code, _masked_line(tokenizer, tokens, place), tokenizer.spelling(tokens[place]), shown)


def _masked_line(tokenizer: Tokenizer, tokens: list[int], place: int) -> str:
    def within_line(near: list[int]) -> list[int]:
        return list(itertools.takewhile(lambda token: token != tokenizer.ids.eos, near))

    through = within_line(tokens[max(0, place - 16) : place + 1][::-1])[::-1]
    before, whole = tokenizer.decode(through), tokenizer.decode(through + within_line(tokens[place + 1 : place + 16]))
    return before.removesuffix(tokenizer.spelling(tokens[place])) + MASK + whole[len(before) :]


def _is_prose(tokenizer: Tokenizer, tokens: list[int], place: int) -> bool:
    """A piece of two letters or more, away from placeholders and markup, which are the same in every language."""
    letters = tokenizer.spelling(tokens[place])
    return len(letters) > 1 and letters.isalpha() and not set("%_/") & set(_masked_line(tokenizer, tokens, place))


def _guess(model: Pretrained, tokens: list[int], place: int, code: str) -> list[Candidate]:
    """From a whole row around the place, as in training."""
    ids, reach = model.tokenizer.ids, (model.model.config.max_len - 2) // 2
    before, after = tokens[max(0, place - reach) : place], tokens[place + 1 : place + 1 + reach]
    return model.fill_tokens([ids.bos, *before, ids.mask, *after], 3, code)[0]
