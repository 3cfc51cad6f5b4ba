import random

from tests.corpus.helpers import write_files

TOPICS = {"time": ["Monday", "March", "week", "minute"], "error": ["invalid", "required", "must", "not"]}


def topic_rows(count, seed):
    """Make rows of a task that any model can learn: each text holds only its label's words."""
    rng = random.Random(seed)
    labels = rng.choices(list(TOPICS), k=count)
    return [(" ".join(rng.choices(TOPICS[label], k=rng.randint(1, 6))), label) for label in labels]


def topic_task(folder, languages=("eng_Latn", "swh_Latn")):
    """Write the task of `topic_rows` in SIB-200's layout."""
    files = {}
    for code in languages:
        for seed, (split, count) in enumerate([("train", 48), ("dev", 12), ("test", 21)]):
            files[f"{code}/{split}.tsv"] = [
                "index_id\tcategory\ttext",
                *(f"1\t{label}\t{text}" for text, label in topic_rows(count, seed)),
            ]
    return write_files(folder, files)
