"""The one exception that users are meant to read."""


class UserError(Exception):
    """A mistake in settings or input. The message gives the cause and the fix, and is shown with no traceback."""
