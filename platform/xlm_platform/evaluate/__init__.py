"""Measures of a model that need no fine-tuning."""
