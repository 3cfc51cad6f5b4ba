"""Tokenize only as much of a text as a model can read, so that a huge one costs no more than a long one."""

from collections.abc import Callable, Iterable, Iterator, Sequence

# Real text has under 10 characters a token. So this many give far more tokens than are wanted, and the cut lies too
# far behind those to change them.
_CHARACTERS_A_TOKEN = 64
_FEWEST_CHARACTERS = 4096
_CHARACTERS_AT_ONCE = 1 << 21

Encode = Callable[[Sequence[str]], list[list[int]]]


def most_characters(tokens: int) -> int:
    """Return how many characters of a text are read to find its first `tokens` tokens."""
    return max(_FEWEST_CHARACTERS, _CHARACTERS_A_TOKEN * tokens)


def encode_starts(texts: Iterable[str], encode: Encode, tokens: int) -> Iterator[list[int]]:
    """Yield the ids of each text's start, which the caller cuts to `tokens`. A few megabytes are encoded at a time."""
    limit = most_characters(tokens)
    starts: list[str] = []
    characters = 0
    for text in texts:
        starts.append(text[:limit])
        characters += len(starts[-1]) + 1
        if characters >= _CHARACTERS_AT_ONCE:
            yield from encode(starts)
            starts = []
            characters = 0
    if starts:
        yield from encode(starts)
