"""Train on a task in some languages, and score each."""
