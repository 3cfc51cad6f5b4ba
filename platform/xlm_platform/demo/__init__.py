"""The demo: a tiny run on built-in text."""
