"""The names in a storage folder. Any other is that of a run or a search."""

PREPARED = "prepared"
LOGS = "logs"
DEMO_TEXT = "demo-text"
DATABASE = "mlflow.db"
ARTIFACTS = "mlflow-artifacts"
RESERVED_NAMES = (PREPARED, LOGS, DEMO_TEXT, DATABASE, ARTIFACTS)

# The record that each kind of work keeps in its folder.
PRETRAINING = "run.json"
FINETUNING = "finetune.json"
SEARCH = "search.json"

CORPUS = "corpus.json"  # What a run trains on.
CORPORA = "corpora"  # A folder with such a file for each of a search's preparations.
