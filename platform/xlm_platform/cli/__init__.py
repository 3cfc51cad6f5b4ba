"""The `xlm` command: its arguments, and its results as tables."""
