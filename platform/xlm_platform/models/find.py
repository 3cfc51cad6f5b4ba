"""Find a trained model or a vocabulary by name, and read all but its weights. This needs no torch."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from xlm_models.config import EncoderConfig
from xlm_models.errors import UserError
from xlm_models.huggingface.config import read_config
from xlm_models.huggingface.files import CONFIG, MODULES
from xlm_models.huggingface.tokenizer import TOKENIZER_FILES, read_tokenizer
from xlm_models.tokenizers import Tokenizer, bpe, load_tokenizer, unigram
from xlm_models.tokenizers.learn_bpe import needs_all_scripts
from xlm_platform.models.checkpoint import Checkpoint, Checkpoints
from xlm_platform.output.console import console, note
from xlm_platform.settings.paths import is_hub_name
from xlm_platform.storage.cache import key_of
from xlm_platform.storage.layout import FINETUNING
from xlm_platform.storage.lines import read_lines
from xlm_platform.storage.location import Location

BEST = "best.json"


@dataclass(frozen=True)
class Exported:
    """A Hugging Face folder."""

    folder: Path
    hub_name: str | None = None  # If the folder is the hub's cache of it.

    @property
    def config(self) -> EncoderConfig:
        return read_config(self.folder)

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.folder)


@dataclass(frozen=True)
class BestTrial:
    """In a fine-tuning run: the trial that was best on dev."""

    trial: str


def find_model(model: str | Path | Location, weights: bool = True) -> Checkpoint | Exported:
    """From a run, a checkpoint, an exported folder or a hub name. `weights` are fetched and checked if asked."""
    location, name = model if isinstance(model, Location) else Location.of(model), str(model)
    if location.is_folder():
        location = _best_trial(location) or location
        if found := Checkpoint.open(location) or Checkpoints.of(location).chosen(note, verify=weights):
            return found
        if location.is_local and (folder := _transformers_folder(Path(location.path))):
            return Exported(folder)
        raise UserError(
            f"{location} holds no model. Give a run that has a checkpoint, a checkpoint or an exported folder."
        )
    if not is_hub_name(name, Path.cwd()):
        raise UserError(f"There is no folder {location}. Give a run, a checkpoint, an exported folder or a hub name.")
    return Exported(_download(name, weights), name)


def is_foreign(checkpoint: Checkpoint) -> bool:
    """Return whether it is the fine-tuning of an encoder that transformers runs. It then has that one's files."""
    return CONFIG in checkpoint.record.files


def _best_trial(run: Location) -> Location | None:
    """Return the trial of a fine-tuning that is best on dev: if the run has not ended, of those stored so far."""
    if best := (run / BEST).read_record(BestTrial):
        return run / best.trial
    if not (run / FINETUNING).exists():
        return None
    trials = [trial for trial in run.children() if trial.is_folder()]
    stored = [(trial, model.record) for trial in trials for model in Checkpoints.of(trial).listed()]
    return min(stored, key=lambda entry: entry[1].valid_loss or 0.0)[0] if stored else None


def _transformers_folder(folder: Path) -> Path | None:
    """Early releases of sentence-transformers kept the encoder in the folder of their first module."""
    modules = sorted(folder.glob("0_*")) if (folder / MODULES).exists() else []
    return next((candidate for candidate in [*modules, folder] if (candidate / CONFIG).exists()), None)


def pinned(name: str) -> tuple[str, str]:
    """A name that stays with the model as it is now, and something that changes when its weights do."""
    found = find_model(name, weights=False)
    if isinstance(found, Checkpoint):
        return found.folder.name, key_of(found.record.files)
    if is_hub_name(name, Path.cwd()):
        return name, f"{name}@{found.folder.name}"
    files = sorted(found.folder.glob("*.safetensors"))
    return name, key_of([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])


def find_vocabulary(name: str) -> Tokenizer:
    """A model's, or a SentencePiece file, or a folder with one or with fastBPE's `codes` and `vocab`."""
    location = Location.of(name)
    if location.exists() and not location.is_folder():
        return _sentencepiece(location)
    if (location / unigram.FILE).exists():
        return _sentencepiece(location / unigram.FILE)
    if (location / CONFIG).exists() or not (location / bpe.CODES).exists():
        found = find_model(name, weights=False)
        if isinstance(found, Checkpoint) and is_foreign(found):
            raise UserError(f"{location} has a tokenizer that only transformers runs, so it gives no vocabulary.")
        return found.tokenizer()
    codes = bpe.parse_codes(read_lines(location / bpe.CODES), str(location / bpe.CODES))
    pieces = bpe.parse_vocab(read_lines(location / bpe.VOCAB), str(location / bpe.VOCAB))
    if (location / bpe.WORDS).exists():
        return bpe.BpeTokenizer(codes, pieces, json.loads((location / bpe.WORDS).read()))
    bpe.require_packages(bpe.WORD_PACKAGES)
    letters = Counter("".join(piece for piece, _ in pieces))
    return bpe.BpeTokenizer(codes, pieces, {"all_scripts": needs_all_scripts({"": letters})})


def _sentencepiece(file: Location) -> Tokenizer:
    try:
        unigram.check_model(content := file.read())
    except (DecodeError, ValueError):
        raise UserError(
            f"{file} is not a SentencePiece unigram model with <unk>, <s> and </s> first and only ordinary pieces "
            "after them. For fastBPE codes, use vocab.codes."
        ) from None
    return load_tokenizer({unigram.FILE: content})


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    if not console.is_terminal:
        disable_progress_bars()
    try:
        return Path(
            snapshot_download(name, allow_patterns=[CONFIG, *TOKENIZER_FILES, *["model*.safetensors*"] * weights])
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{name} is no folder here, and the Hugging Face hub did not give it: {reason}") from None
