"""Measures of a model that need no fine-tuning, and the task data that fine-tuning shares."""
