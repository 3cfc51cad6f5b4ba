"""The same tasks with the usual libraries: `python -m benchmarks.commands.peers TASK ARGUMENT…`.

Each imports only what it needs. MODEL is an export of ours, so the shape and the vocabulary are the same.
"""

from __future__ import annotations

import csv
import lzma
import os
import random
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

STEPS, ROWS, LENGTH, SAMPLE_BYTES = 3, 32, 128, 32_000_000


def prepare(corpus: str, model: str) -> None:
    """SentencePiece learns as large a vocabulary on as large a sample, and `datasets.map` encodes."""
    import datasets
    import sentencepiece
    from transformers import AutoTokenizer

    tokenizer, files = AutoTokenizer.from_pretrained(model), sorted(Path(corpus).iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        text = datasets.Dataset.from_text(list(map(str, files)), cache_dir=scratch)
        share, rng = SAMPLE_BYTES / text.data.nbytes, random.Random(0)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for line in text.data["text"].to_pylist() if line and rng.random() < share),
            model_prefix=f"{scratch}/pieces",
            vocab_size=len(tokenizer),
            hard_vocab_limit=False,
        )
        options = {"return_attention_mask": False, "verbose": False}
        processes = os.cpu_count() if share < 1 else None
        text.map(tokenizer, input_columns="text", fn_kwargs=options, batched=True, num_proc=processes)


def _trainer(model: Any, folder: str, arguments: dict[str, Any], **parts: Any) -> Any:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Tell(TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            print(f"step {state.global_step}/", file=sys.stderr, flush=True)

    settings = {"per_device_train_batch_size": ROWS, "report_to": [], "disable_tqdm": True, "use_cpu": True}
    return Trainer(model, TrainingArguments(folder, **settings | arguments), callbacks=[Tell()], **parts)


def train(model: str) -> None:
    """The `Trainer` on random ids, which saves once. It reads no text, validates nothing and records nothing."""
    import torch
    import transformers

    config, tokenizer = (kind.from_pretrained(model) for kind in (transformers.AutoConfig, transformers.AutoTokenizer))
    rows = [{"input_ids": row} for row in torch.randint(4, config.vocab_size, (STEPS * ROWS, LENGTH))]
    with tempfile.TemporaryDirectory() as folder:
        new = transformers.AutoModelForMaskedLM.from_config(config)
        masking = transformers.DataCollatorForLanguageModeling(tokenizer)
        _trainer(new, folder, {"max_steps": STEPS}, train_dataset=rows, data_collator=masking).train()


def on_ray(kind: str, model: str) -> None:
    """`train` under Ray Train with one worker, or under Ray Tune as two trials."""
    import ray
    from ray import tune

    from xlm_platform.runtime.embedded import scratch_folder, start_embedded

    cores, model = os.cpu_count() or 1, str(Path(model).absolute())
    with scratch_folder() as scratch, ExitStack() as stack:
        start_embedded(stack, scratch)
        if kind == "tune":
            trials = {"param_space": {"alpha": tune.grid_search([0.3, 0.7])}}
            tuner = tune.Tuner(lambda _: train(model), run_config=tune.RunConfig(storage_path=scratch), **trials)
            assert not tuner.fit().errors
            return
        from ray.train.torch import TorchTrainer

        scaling = ray.train.ScalingConfig(num_workers=1, resources_per_worker={"CPU": cores})
        run = ray.train.RunConfig(storage_path=scratch)
        TorchTrainer(lambda: train(model), scaling_config=scaling, run_config=run).fit()


def fill_mask(model: str, text: str) -> None:
    from transformers import pipeline

    print(pipeline("fill-mask", model)(text))


def _embedder(model: str) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(model, device="cpu").encode


def embed(model: str, file: str) -> None:
    print(_embedder(model)(Path(file).read_text().splitlines()).tolist())


def _splits(task: str, most: str) -> list[tuple[list[str], list[str]]]:
    """The texts and labels of English train and dev, and of English and Swahili test."""
    splits = []
    for part in ("eng_Latn/train", "eng_Latn/dev", "eng_Latn/test", "swh_Latn/test"):
        [path] = Path(task).glob(f"{part}.tsv*")
        with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t"))[: int(most)]
        splits.append(([row["text"] for row in rows], [row["category"] for row in rows]))
    return splits


def probe(model: str, task: str, most: str) -> None:
    from sklearn.linear_model import LogisticRegression

    encode = _embedder(model)
    training, *others = ((encode(texts), labels) for texts, labels in _splits(task, most))
    fitted = LogisticRegression(max_iter=1000).fit(*training)
    print([fitted.score(*split) for split in others])


def finetune(model: str, task: str, most: str) -> None:
    import transformers

    tokenizer, splits = transformers.AutoTokenizer.from_pretrained(model), _splits(task, most)
    names = sorted({label for _, labels in splits for label in labels})
    training, *others = (
        [{**tokenizer(text, truncation=True), "labels": names.index(label)} for text, label in zip(*split, strict=True)]
        for split in splits
    )
    new = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=len(names))
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(new, folder, {"num_train_epochs": 1}, train_dataset=training, processing_class=tokenizer)
        trainer.train()
        print([trainer.predict(split).metrics for split in others])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
