"""Stored models: checkpoints, finding and loading a model, and exporting it."""
