"""Our weights under transformers' names, in both directions."""

import re

import torch
from torch import Tensor

from xlm_models.config import EncoderConfig, Layout
from xlm_models.errors import UserError
from xlm_models.huggingface.config import XLM_R_IDS, first_position
from xlm_models.tasks import model_class
from xlm_models.tokenizers import SpecialIds

_POSITIONS = "encoder.embeddings.positions"
_LANGUAGES = "encoder.embeddings.languages"
_TOKEN_TYPES = "roberta.embeddings.token_type_embeddings.weight"
_WITH_TOKEN_TYPES = ("xlm-r", "xlm-r-xl")
_ENCODER_PREFIXES = {"xlm": "transformer.", "xlm-r": "roberta.", "xlm-r-xl": "roberta.", "modern": "model."}

# Replacements that turn one of our names into transformers', applied in order.
# {} stands for query, key and value, and {0[0]} for their first letters.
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
    "xlm": [
        (r"^head", "pred_layer.proj"),
        (r"^encoder\.embeddings\.tokens", "transformer.embeddings.weight"),
        (r"^encoder\.embeddings\.positions", "transformer.position_embeddings.weight"),
        (r"^encoder\.embeddings\.languages", "transformer.lang_embeddings.weight"),
        (r"^encoder\.embeddings\.norm", "transformer.layer_norm_emb"),
        (r"^encoder\.blocks\.(\d+)\.attention_norm", r"transformer.layer_norm1.\1"),
        (r"^encoder\.blocks\.(\d+)\.ffn_norm", r"transformer.layer_norm2.\1"),
        (r"^encoder\.blocks\.(\d+)\.(attention|ffn)", r"transformer.\2s.\1"),
        (r"\.qkv", ".{0[0]}_lin"),
        (r"\.out", ".out_lin"),
        (r"\.up", ".lin1"),
        (r"\.down", ".lin2"),
    ],
    "xlm-r": [*_ROBERTA, ("attention_norm", "attention.output.LayerNorm"), ("ffn_norm", "output.LayerNorm")],
    "xlm-r-xl": [*_ROBERTA, ("attention_norm", "attention.self_attn_layer_norm"), ("ffn_norm", "LayerNorm")],
    "modern": [
        (r"^head\.bias", "decoder.bias"),
        (r"^encoder\.embeddings\.tokens", "model.embeddings.tok_embeddings.weight"),
        (r"^encoder\.blocks", "model.layers"),
        (r"^encoder", "model"),
        (r"attention\.qkv", "attn.Wqkv"),
        (r"attention\.out", "attn.Wo"),
        (r"attention_norm", "attn_norm"),
        (r"ffn\.up", "mlp.Wi"),
        (r"ffn\.down", "mlp.Wo"),
        (r"ffn_norm", "mlp_norm"),
    ],
}


def _task_renames(config: EncoderConfig) -> list[tuple[str, str]]:
    if not config.task:
        return []
    if config.modern or config.task.kind == "tagging":
        return [(r"^head\.out", "classifier")]
    if config.layout == "xlm":
        return [(r"^head\.out", "sequence_summary.summary")]
    return [(r"^head\.out", "classifier.out_proj"), (r"^head", "classifier")]


def _hf_names(name: str, config: EncoderConfig) -> list[str]:
    """Return transformers' name for one of our tensors, or three names where it keeps query, key and value apart."""
    for pattern, replacement in _task_renames(config) + _RENAMES[config.layout]:
        name = re.sub(pattern, replacement, name)
    if "{" not in name:
        return [name]
    return [name.format(part) for part in ("query", "key", "value")]


def with_default_language(weights: dict[str, Tensor], row: int) -> dict[str, Tensor]:
    """Return weights of the same model, with one language's embedding moved into the positions.

    transformers adds none unless it is given `langs`, which its pipelines never do. They then read this language.
    """
    language = weights[_LANGUAGES][row]  # [W]
    return weights | {_LANGUAGES: weights[_LANGUAGES] - language, _POSITIONS: weights[_POSITIONS] + language}


def to_hf_weights(config: EncoderConfig, weights: dict[str, Tensor], ids: SpecialIds = XLM_R_IDS) -> dict[str, Tensor]:
    hf_weights = {}
    if config.layout in _WITH_TOKEN_TYPES:
        positions = weights[_POSITIONS]
        unused_positions = positions.new_zeros(first_position(ids.pad), config.width)
        weights = weights | {_POSITIONS: torch.cat([unused_positions, positions])}
        hf_weights[_TOKEN_TYPES] = positions.new_zeros(1, config.width)
    for name, tensor in weights.items():
        hf_names = _hf_names(name, config)
        if len(hf_names) == 1:
            hf_weights[hf_names[0]] = tensor
            continue
        for hf_name, part in zip(hf_names, tensor.chunk(3), strict=True):
            hf_weights[hf_name] = part.clone()  # safetensors refuses tensors that share memory.
    return hf_weights


def from_hf_weights(config: EncoderConfig, hf_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    with torch.device("meta"):
        empty_model = model_class(config)(config)
    hf_weights = _under_usual_names(hf_weights, config.layout)
    weights = {name: _joined(hf_weights, _hf_names(name, config)) for name in empty_model.state_dict()}
    if config.layout in _WITH_TOKEN_TYPES:  # Every token has type 0, so the positions can carry that row.
        weights[_POSITIONS] = weights[_POSITIONS][-config.max_len :] + hf_weights[_TOKEN_TYPES][0]
    return weights


def _under_usual_names(hf_weights: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """Undo the ways in which a saved model's names can differ from those in `_RENAMES`."""
    if "pred_layer.proj.weight" in hf_weights:  # Of two tied weights, safetensors keeps either.
        hf_weights = {"transformer.embeddings.weight": hf_weights["pred_layer.proj.weight"]} | hf_weights
    prefix = _ENCODER_PREFIXES[layout]
    if any(name.startswith(prefix) for name in hf_weights):
        return hf_weights
    # An encoder that was saved by itself has no prefix.
    return {prefix + name: tensor for name, tensor in hf_weights.items()}


def _joined(hf_weights: dict[str, Tensor], names: list[str]) -> Tensor:
    """Return the named tensors as one, in fp32."""
    for name in names:
        if name not in hf_weights:
            raise UserError(f"This model lacks {name}. Copy or save it again.")
    if len(names) == 1:
        return hf_weights[names[0]].float()
    return torch.cat([hf_weights[name] for name in names]).float()
