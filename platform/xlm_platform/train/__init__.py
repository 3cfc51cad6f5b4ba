"""Training runs: the loop, its checkpoints and validation, and its launch on Ray Train."""
