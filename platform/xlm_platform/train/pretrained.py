"""Load a trained model from a run, a checkpoint, an exported folder or the hub, and export it."""

from pathlib import Path

import torch

from xlm_models.errors import UserError
from xlm_models.heads import LanguageModel
from xlm_models.huggingface.folder import load_model_from, save_folder
from xlm_models.inference import Pretrained
from xlm_platform.storage import Location
from xlm_platform.train.card import model_card
from xlm_platform.train.checkpoint import Checkpoint
from xlm_platform.train.stored_model import Exported, find_model
from xlm_platform.train.tensors import read_model


def read_weights(found: Checkpoint | Exported) -> LanguageModel:
    return read_model(found) if isinstance(found, Checkpoint) else load_model_from(found.folder)


def load_model(name: str | Path) -> Pretrained:
    found = find_model(name)
    return Pretrained(read_weights(found).to("cuda" if torch.cuda.is_available() else "cpu"), found.tokenizer())


def export_model(name: str | Path | Location, folder: Path, overwrite: bool = False) -> None:
    if folder.exists() and not (folder.is_dir() and (overwrite or not any(folder.iterdir()))):
        raise UserError(
            f"{folder} is not an empty folder. Choose another, or replace the model in it with --overwrite."
        )
    found = find_model(name)
    model, tokenizer = read_weights(found), found.tokenizer()
    try:
        save_folder(model, tokenizer, folder)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    card = model_card(model.config, tokenizer, found.record if isinstance(found, Checkpoint) else None)
    (folder / "README.md").write_text(card, encoding="utf-8")
