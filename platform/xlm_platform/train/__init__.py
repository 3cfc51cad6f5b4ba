"""Pretraining runs. The modules here run in the command's own process."""
