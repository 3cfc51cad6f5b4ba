"""SIB-200 with transformers alone: its tokenizer, `XLMRobertaForSequenceClassification` and the `Trainer`."""

import csv
import lzma
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

MODEL = "FacebookAI/xlm-roberta-base"
ENGLISH = "eng_Latn"


@dataclass(frozen=True)
class Settings:
    """Both sides train with these, a linear warm-up over a tenth of the steps, and a linear decay."""

    epochs: int = 3
    batch_size: int = 16
    lr: float = 5e-5


def train_peer(
    folder: Path,
    languages: Sequence[str],
    seed: int,
    trim: bool,
    steps: int | None = None,
    tick: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Each language's test accuracy at the epoch that is best on English dev. With `steps`, nothing is scored."""
    settings, tokenizer = Settings(), transformers.AutoTokenizer.from_pretrained(MODEL)
    parts = [(ENGLISH, "train"), (ENGLISH, "dev"), *((code, "test") for code in languages)]
    tables = {part: _read(folder, *part) for part in parts}
    names = sorted({row["category"] for row in tables[ENGLISH, "train"]})
    data = {
        part: [
            {"input_ids": tokenizer(row["text"])["input_ids"], "labels": names.index(row["category"])} for row in rows
        ]
        for part, rows in tables.items()
    }
    transformers.set_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(names))
    if trim:
        _trim(model, [example for examples in data.values() for example in examples])

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    class NoDecayOnEmbeddings(transformers.Trainer):
        def get_decay_parameter_names(self, model: Any) -> list[str]:
            return [name for name in super().get_decay_parameter_names(model) if "embeddings" not in name]

    with tempfile.TemporaryDirectory() as scratch:
        each_epoch = "no" if steps else "epoch"
        arguments = transformers.TrainingArguments(
            scratch,
            num_train_epochs=settings.epochs,
            max_steps=steps or -1,
            per_device_train_batch_size=settings.batch_size,
            learning_rate=settings.lr,
            warmup_steps=0.1,
            optim="adamw_torch_fused",
            adam_beta2=0.98,
            adam_epsilon=1e-6,
            weight_decay=0.01,
            seed=seed,
            eval_strategy=each_epoch,
            save_strategy=each_epoch,
            save_only_model=True,
            load_best_model_at_end=not steps,
            metric_for_best_model="accuracy",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = NoDecayOnEmbeddings(
            model,
            arguments,
            transformers.DataCollatorWithPadding(tokenizer),
            data[ENGLISH, "train"],
            data[ENGLISH, "dev"],
            compute_metrics=lambda out: {"accuracy": float((out.predictions.argmax(1) == out.label_ids).mean())},
            callbacks=[Ticks()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        by_length = {code: sorted(data[code, "test"], key=lambda one: len(one["input_ids"])) for code in languages}
        return {code: trainer.predict(examples).metrics["test_accuracy"] for code, examples in by_length.items()}


def _read(folder: Path, code: str, split: str) -> list[dict[str, str]]:
    [path] = (folder / code).glob(f"{split}.tsv*")
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def _trim(model: Any, examples: list[dict[str, Any]]) -> None:
    """Keep the embedding rows that the examples use, and renumber their ids. The four leading specials stay put."""
    kept = sorted({0, 1, 2, 3}.union(*(example["input_ids"] for example in examples)))
    new_id = {old: new for new, old in enumerate(kept)}
    for example in examples:
        example["input_ids"] = [new_id[old] for old in example["input_ids"]]
    rows = model.get_input_embeddings().weight.detach()[kept]
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(rows, freeze=False, padding_idx=1))
    model.config.vocab_size = len(kept)
