"""A reader for each format of raw text."""
