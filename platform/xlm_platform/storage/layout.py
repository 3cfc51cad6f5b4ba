"""The names in a storage folder. Any other is that of a run or a search."""

PREPARED, LOGS, DEMO_TEXT = "prepared", "logs", "demo-text"
DATABASE, ARTIFACTS = "mlflow.db", "mlflow-artifacts"
TAKEN = (PREPARED, LOGS, DEMO_TEXT, DATABASE, ARTIFACTS)

# The record that each kind of work keeps in its folder.
PRETRAINING, FINETUNING, SEARCH = "run.json", "finetune.json", "search.json"

# What a run trains on, and the same for each of a search's preparations.
CORPUS, CORPORA = "corpus.json", "corpora"
