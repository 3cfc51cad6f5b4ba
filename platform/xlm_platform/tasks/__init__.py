"""Labelled data: a task's files, its examples and its metrics."""
