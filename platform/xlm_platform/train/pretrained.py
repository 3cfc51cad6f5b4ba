"""Open a trained model from a run, a checkpoint, an exported folder or the hub, and export it."""

import re
from pathlib import Path

import torch

from xlm_models.errors import UserError
from xlm_models.heads import MaskedLM
from xlm_models.huggingface.folder import FILE_PATTERNS, load_folder, save_folder
from xlm_models.inference import Pretrained
from xlm_models.tokenizers.unigram import UnigramTokenizer
from xlm_platform.console import note
from xlm_platform.storage import Location
from xlm_platform.train.card import model_card
from xlm_platform.train.checkpoint import VOCABULARY, Checkpoint, Checkpoints, Record
from xlm_platform.train.tensors import read_model

Opened = tuple[MaskedLM, UnigramTokenizer, Record | None]


def load_model(name: str | Path) -> Pretrained:
    model, tokenizer, _ = _open(name)
    return Pretrained(model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer)


def export_model(name: str | Path | Location, folder: Path, overwrite: bool = False) -> None:
    if folder.exists() and not (folder.is_dir() and (overwrite or not any(folder.iterdir()))):
        raise UserError(
            f"{folder} is not an empty folder. Choose another, or replace the model in it with --overwrite."
        )
    model, tokenizer, record = _open(name)
    try:
        save_folder(model, tokenizer, folder)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    (folder / "README.md").write_text(model_card(model.config, record), encoding="utf-8")


def _open(model: str | Path | Location) -> Opened:
    location, name = model if isinstance(model, Location) else Location.of(model), str(model)
    if location.is_folder():
        if checkpoint := Checkpoint.open(location):
            return _from_checkpoint(checkpoint)
        if opened := Checkpoints.of(location).load_newest(_from_checkpoint, note):
            return opened
        if location.is_local and (location / "config.json").exists():
            return *load_folder(Path(location.path)), None
        raise UserError(
            f"{location} holds no model. Give a run that has a checkpoint, a checkpoint or an exported folder."
        )
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or Path(name.partition("/")[0]).exists():
        raise UserError(f"There is no folder {location}. Give a run, a checkpoint, an exported folder or a hub name.")
    return *load_folder(_download(name)), None


def _from_checkpoint(checkpoint: Checkpoint) -> Opened:
    return read_model(checkpoint), UnigramTokenizer(checkpoint.read(VOCABULARY)), checkpoint.record


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=FILE_PATTERNS))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{name} is no folder here, and the Hugging Face hub did not give it: {reason}") from None
