"""Our config and weights under transformers' names, in both directions."""

import re
from typing import Any

import torch
from torch import Tensor

from xlm_models.config import EncoderConfig, Layout
from xlm_models.errors import UserError
from xlm_models.heads import MaskedLM

_CLASSES: dict[Layout, tuple[str, str]] = {
    "xlm-r": ("xlm-roberta", "XLMRobertaForMaskedLM"),
    "xlm-r-xl": ("xlm-roberta-xl", "XLMRobertaXLForMaskedLM"),
}
_FIELDS = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
    "dropout": "hidden_dropout_prob",
    "norm_eps": "layer_norm_eps",
}
_FIRST_POSITION = 2  # fairseq counts positions from the padding id + 1.
_POSITIONS = "encoder.embeddings.positions"
_TOKEN_TYPES = "roberta.embeddings.token_type_embeddings.weight"

# Replacements that turn one of our names into theirs, applied in order. {} stands for query, key and value.
_ROBERTA = [
    (r"^head\.norm", "lm_head.layer_norm"),
    (r"^head", "lm_head"),
    (r"^encoder\.embeddings\.tokens", "roberta.embeddings.word_embeddings.weight"),
    (r"^encoder\.embeddings\.positions", "roberta.embeddings.position_embeddings.weight"),
    (r"^encoder\.embeddings\.norm", "roberta.embeddings.LayerNorm"),
    (r"^encoder\.final_norm", "roberta.encoder.LayerNorm"),
    (r"^encoder\.blocks", "roberta.encoder.layer"),
    (r"attention\.qkv", "attention.self.{}"),
    (r"attention\.out", "attention.output.dense"),
    (r"ffn\.up", "intermediate.dense"),
    (r"ffn\.down", "output.dense"),
]
_RENAMES: dict[Layout, list[tuple[str, str]]] = {
    "xlm-r": [*_ROBERTA, ("attention_norm", "attention.output.LayerNorm"), ("ffn_norm", "output.LayerNorm")],
    "xlm-r-xl": [*_ROBERTA, ("attention_norm", "attention.self_attn_layer_norm"), ("ffn_norm", "LayerNorm")],
}


def to_hf_config(config: EncoderConfig) -> dict[str, Any]:
    model_type, architecture = _CLASSES[config.layout]
    return {theirs: getattr(config, ours) for ours, theirs in _FIELDS.items()} | {
        "model_type": model_type,
        "architectures": [architecture],
        "attention_probs_dropout_prob": config.dropout,
        "hidden_act": "gelu",
        "max_position_embeddings": config.max_len + _FIRST_POSITION,
        "type_vocab_size": 1,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }


def from_hf_config(theirs: dict[str, Any]) -> EncoderConfig:
    layouts = {model_type: layout for layout, (model_type, _) in _CLASSES.items()}
    if theirs.get("model_type") not in layouts:
        raise UserError(f"This model's type is {theirs.get('model_type')}. Use one of: {', '.join(layouts)}.")
    required = {
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "tie_word_embeddings": True,
        "pad_token_id": 1,
        "is_decoder": False,
    }
    for key, value in required.items():
        if theirs.get(key, value) != value:
            raise UserError(f"This model has {key}={theirs[key]!r}, and only {value!r} is supported.")
    return EncoderConfig(
        **{ours: theirs[name] for ours, name in _FIELDS.items()},
        max_len=theirs["max_position_embeddings"] - _FIRST_POSITION,
        layout=layouts[theirs["model_type"]],
    )


def _their_names(name: str, layout: Layout) -> list[str]:
    for pattern, replacement in _RENAMES[layout]:
        name = re.sub(pattern, replacement, name)
    return [name.format(part) for part in ("query", "key", "value")] if "{}" in name else [name]


def to_hf_weights(config: EncoderConfig, ours: dict[str, Tensor]) -> dict[str, Tensor]:
    positions = ours[_POSITIONS]
    unused = positions.new_zeros(_FIRST_POSITION, config.width)
    theirs = {_TOKEN_TYPES: positions.new_zeros(1, config.width)}
    for name, tensor in (ours | {_POSITIONS: torch.cat([unused, positions])}).items():
        names = _their_names(name, config.layout)
        theirs |= zip(names, [part.clone() for part in tensor.chunk(3)] if len(names) > 1 else [tensor], strict=True)
    return theirs


def from_hf_weights(config: EncoderConfig, theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    with torch.device("meta"):
        wanted = {name: _their_names(name, config.layout) for name in MaskedLM(config).state_dict()}
    if missing := [name for names in wanted.values() for name in names if name not in theirs]:
        raise UserError(f"This model lacks {missing[0]}. Use one that was saved with its masked-language-model head.")
    ours = {
        name: (torch.cat([theirs[part] for part in names]) if len(names) > 1 else theirs[names[0]]).float()
        for name, names in wanted.items()
    }
    # Every token has type 0, so that row is a constant that the positions can carry.
    ours[_POSITIONS] = ours[_POSITIONS][_FIRST_POSITION:] + theirs[_TOKEN_TYPES][0]
    return ours
