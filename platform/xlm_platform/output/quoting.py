"""Show what a user wrote inside a message: briefly, with no password, and with nothing that a terminal would obey."""

from xlm_platform.network.uris import without_secrets

_LONGEST = 200


def escaped(text: str) -> str:
    """Return the text with each character that does not print, such as ESC, written as an escape."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shown(text: str) -> str:
    """Return the text without its passwords, shortened and escaped."""
    text = without_secrets(text)  # First, since a password that has been cut in two is no longer recognised.
    if len(text) > _LONGEST:
        text = f"{text[:_LONGEST]}…"
    return escaped(text)


def quoted(value: object) -> str:
    """Return a value as Python writes it, made fit for a message by `shown`."""
    return shown(repr(value))
