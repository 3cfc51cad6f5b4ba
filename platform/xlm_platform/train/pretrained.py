"""Load a trained model from a run, a checkpoint, an exported folder or the hub, and export it."""

from pathlib import Path

import torch

from xlm_models.errors import UserError
from xlm_models.heads import Model
from xlm_models.huggingface.folder import load_model_from, save_folder
from xlm_models.inference import Pretrained
from xlm_models.tokenizers import Tokenizer
from xlm_platform.corpus.codes import matching
from xlm_platform.storage import Location
from xlm_platform.train.card import model_card
from xlm_platform.train.checkpoint import Checkpoint, Record
from xlm_platform.train.stored_model import Exported, find_model
from xlm_platform.train.tensors import read_model


def read_weights(found: Checkpoint | Exported) -> Model:
    return read_model(found) if isinstance(found, Checkpoint) else load_model_from(found.folder)


def load_model(name: str | Path | Location, device: torch.device | None = None) -> Pretrained:
    found = find_model(name)
    return Pretrained(read_weights(found).to(device or _best_device()), found.tokenizer())


def load_any(name: str, device: torch.device | None = None) -> Pretrained:
    """One of our layouts if it is, and else whatever encoder transformers makes of it."""
    if isinstance(found := find_model(name, weights=False), Exported):
        try:
            _ = found.config, found.tokenizer()
        except UserError:
            from xlm_platform.evaluate.foreign import load_foreign

            (foreign := load_foreign(name)).model.to(device or _best_device())
            return foreign
    return load_model(name, device)


def export_model(name: str | Path | Location, folder: Path, overwrite: bool = False, lang: str | None = None) -> None:
    check_target(folder, overwrite)
    found = find_model(name)
    record = found.record if isinstance(found, Checkpoint) else None
    write_export(read_weights(found), found.tokenizer(), record, folder, lang)


def check_target(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not (folder.is_dir() and (overwrite or not any(folder.iterdir()))):
        raise UserError(
            f"{folder} is not an empty folder. Choose another, or replace the model in it with --overwrite."
        )


def write_export(
    model: Model, tokenizer: Tokenizer, record: Record | None, folder: Path, lang: str | None = None
) -> None:
    languages = model.config.languages
    lang = (lang or matching("en", languages) or languages[0]) if languages else None
    try:
        save_folder(model, tokenizer, folder, lang)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    (folder / "README.md").write_text(model_card(model.config, tokenizer, record, lang), encoding="utf-8")


def _best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
