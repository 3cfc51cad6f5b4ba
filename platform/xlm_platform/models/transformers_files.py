"""Load an encoder that is not in one of our layouts through transformers, and export its fine-tuning."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from xlm_models.config import EncoderConfig
from xlm_models.errors import UserError
from xlm_models.huggingface.config import from_hf_task
from xlm_models.huggingface.files import CONFIG, read_json
from xlm_platform.models.checkpoint import MODEL, Checkpoint
from xlm_platform.models.find import Exported
from xlm_platform.models.tensors import whole_tensors
from xlm_platform.models.transformers_model import (
    ForeignLanguageModel,
    ForeignModel,
    ForeignTaskModel,
    is_pooler,
    task_class,
)
from xlm_platform.models.transformers_tokenizer import ForeignTokenizer


def load_foreign(found: Exported) -> ForeignModel:
    """Load the encoder with the head that its files hold. A head that transformers would make up is left off."""
    source = found.hub_name or str(found.folder)
    settings = read_json(found.folder / CONFIG)
    task = from_hf_task(settings)
    with _using_transformers(source) as transformers:
        their_tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        tokenizer = ForeignTokenizer(their_tokenizer, found.folder)
        their_config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        can_fill_masks = type(their_config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and tokenizer.has_mask
        auto_class = transformers.AutoModelForMaskedLM if can_fill_masks else transformers.AutoModel
        theirs, report = (task_class(task) if task else auto_class).from_pretrained(
            source, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    missing = sorted(report["missing_keys"])
    _refuse_gaps_in_the_encoder(source, theirs, missing)
    shape = _shape(theirs, tokenizer)
    if missing or not (task or can_fill_masks):
        return ForeignModel(theirs.base_model, settings, replace(shape, headless=True), tokenizer)
    if task:
        return ForeignTaskModel(theirs, settings, shape.for_task(task, None), tokenizer)
    return ForeignLanguageModel(theirs, settings, shape, tokenizer)


def read_foreign(checkpoint: Checkpoint) -> ForeignTaskModel:
    """Load a stored fine-tuning, which needs nothing of its parent."""
    files = {name: checkpoint.read(name) for name in checkpoint.record.files if not name.endswith(".safetensors")}
    assert checkpoint.config.task is not None
    with _using_transformers(str(checkpoint.folder)) as transformers, tempfile.TemporaryDirectory() as folder:
        _write_files(files, Path(folder))
        their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer = ForeignTokenizer(their_tokenizer, Path(folder))
        model = ForeignTaskModel.untrained(
            json.loads(files[CONFIG]), checkpoint.config, tokenizer, checkpoint.config.task
        )
    model.load_state_dict(whole_tensors(checkpoint, MODEL))
    return model


def save_foreign(model: ForeignTaskModel, folder: Path) -> None:
    """The config and the tokenizer's files come from the parent's, so each version of transformers reads them alike."""
    model.theirs.save_pretrained(folder)
    _write_files(model.files, folder)


def _write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


@contextmanager
def _using_transformers(source: str) -> Iterator[Any]:
    """Yield the library, made quiet, and turn its refusals into ours."""
    from safetensors import SafetensorError

    try:
        import transformers
    except ImportError:
        raise UserError(
            f"{source} is not in one of our layouts, so it needs transformers: pip install transformers"
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"transformers cannot load {source} as an encoder: {reason}") from None


def _refuse_gaps_in_the_encoder(source: str, theirs: Any, missing: list[str]) -> None:
    prefix = "" if theirs.base_model is theirs else f"{theirs.base_model_prefix}."
    if gaps := [name for name in missing if name.startswith(prefix) and not is_pooler(name)]:
        raise UserError(f"{source} lacks the weight {gaps[0]}, which would be random. Copy or save the model again.")


def _shape(theirs: Any, tokenizer: ForeignTokenizer) -> EncoderConfig:
    settings = theirs.config
    positions = getattr(getattr(theirs.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)
    unused_positions = 0 if padding is None else padding + 1  # RoBERTa's kind counts them from there.
    return EncoderConfig(
        vocab_size=tokenizer.size,
        layers=settings.num_hidden_layers,
        width=settings.hidden_size,
        heads=settings.num_attention_heads,
        ffn_width=4 * settings.hidden_size,
        max_len=min(settings.max_position_embeddings - unused_positions, tokenizer.theirs.model_max_length),
    )
