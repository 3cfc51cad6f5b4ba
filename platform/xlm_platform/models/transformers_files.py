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
from xlm_models.huggingface.config import first_position, from_hf_task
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
        tokenizer = _load_tokenizer(transformers, source, found.folder)
        hf_config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        can_fill_masks = type(hf_config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and tokenizer.has_mask
        if task:
            auto_class = task_class(task)
        elif can_fill_masks:
            auto_class = transformers.AutoModelForMaskedLM
        else:
            auto_class = transformers.AutoModel
        hf_model, report = auto_class.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    missing = sorted(report["missing_keys"])
    _refuse_gaps_in_the_encoder(source, hf_model, missing)
    shape = _shape(hf_model, tokenizer)
    has_head = (task or can_fill_masks) and not missing
    if not has_head:
        return ForeignModel(hf_model.base_model, settings, replace(shape, headless=True), tokenizer)
    if task:
        return ForeignTaskModel(hf_model, settings, shape.for_task(task, None), tokenizer)
    return ForeignLanguageModel(hf_model, settings, shape, tokenizer)


def _load_tokenizer(transformers: Any, source: str, folder: Path) -> ForeignTokenizer:
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    return ForeignTokenizer(hf_tokenizer, folder)


def read_foreign(checkpoint: Checkpoint) -> ForeignTaskModel:
    """Load a stored fine-tuning, which needs nothing of its parent."""
    files = {name: checkpoint.read(name) for name in checkpoint.record.files if not name.endswith(".safetensors")}
    config = checkpoint.config
    assert config.task is not None
    with _using_transformers(str(checkpoint.folder)) as transformers, tempfile.TemporaryDirectory() as folder:
        _write_files(files, Path(folder))
        tokenizer = _load_tokenizer(transformers, folder, Path(folder))
        model = ForeignTaskModel.untrained(json.loads(files[CONFIG]), config, tokenizer, config.task)
    model.load_state_dict(whole_tensors(checkpoint, MODEL))
    return model


def save_foreign(model: ForeignTaskModel, folder: Path) -> None:
    """Export a fine-tuning.

    The config and the tokenizer's files come from the parent's, so each version of transformers reads them alike.
    """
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


def _refuse_gaps_in_the_encoder(source: str, hf_model: Any, missing: list[str]) -> None:
    prefix = "" if hf_model.base_model is hf_model else f"{hf_model.base_model_prefix}."
    gaps = [name for name in missing if name.startswith(prefix) and not is_pooler(name)]
    if gaps:
        raise UserError(f"{source} lacks the weight {gaps[0]}, which would be random. Copy or save the model again.")


def _shape(hf_model: Any, tokenizer: ForeignTokenizer) -> EncoderConfig:
    """Describe a transformers model's size in a config of ours."""
    hf_config = hf_model.config
    embeddings = getattr(hf_model.base_model, "embeddings", None)
    positions = getattr(embeddings, "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)
    unused_positions = 0 if padding is None else first_position(padding)
    return EncoderConfig(
        vocab_size=tokenizer.size,
        layers=hf_config.num_hidden_layers,
        width=hf_config.hidden_size,
        heads=hf_config.num_attention_heads,
        ffn_width=4 * hf_config.hidden_size,
        max_len=min(hf_config.max_position_embeddings - unused_positions, tokenizer.hf_tokenizer.model_max_length),
    )
