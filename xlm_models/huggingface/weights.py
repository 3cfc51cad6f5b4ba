"""Our weights under transformers' names, in both directions."""

import re

import torch
from torch import Tensor

from xlm_models.config import EncoderConfig, Layout
from xlm_models.errors import UserError
from xlm_models.huggingface.config import XLM_R_IDS, first_position
from xlm_models.tasks import model_class
from xlm_models.tokenizers import SpecialIds

_POSITIONS, _LANGUAGES = "encoder.embeddings.positions", "encoder.embeddings.languages"
_TOKEN_TYPES = "roberta.embeddings.token_type_embeddings.weight"
_WITH_TOKEN_TYPES = ("xlm-r", "xlm-r-xl")
_ENCODER_PREFIXES = {"xlm": "transformer.", "xlm-r": "roberta.", "xlm-r-xl": "roberta.", "modern": "model."}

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


def _their_names(name: str, config: EncoderConfig) -> list[str]:
    for pattern, replacement in _task_renames(config) + _RENAMES[config.layout]:
        name = re.sub(pattern, replacement, name)
    return [name.format(part) for part in ("query", "key", "value")] if "{" in name else [name]


def with_default_language(ours: dict[str, Tensor], row: int) -> dict[str, Tensor]:
    """The same model, with that language's embedding moved into the positions.

    transformers adds none unless it is given `langs`, which its pipelines never do. They then read this language.
    """
    own = ours[_LANGUAGES][row]
    return ours | {_LANGUAGES: ours[_LANGUAGES] - own, _POSITIONS: ours[_POSITIONS] + own}


def to_hf_weights(config: EncoderConfig, ours: dict[str, Tensor], ids: SpecialIds = XLM_R_IDS) -> dict[str, Tensor]:
    theirs = {}
    if config.layout in _WITH_TOKEN_TYPES:
        positions = ours[_POSITIONS]
        ours = ours | {_POSITIONS: torch.cat([positions.new_zeros(first_position(ids.pad), config.width), positions])}
        theirs[_TOKEN_TYPES] = positions.new_zeros(1, config.width)
    for name, tensor in ours.items():
        names = _their_names(name, config)
        theirs |= zip(names, [part.clone() for part in tensor.chunk(3)] if len(names) > 1 else [tensor], strict=True)
    return theirs


def from_hf_weights(config: EncoderConfig, theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    with torch.device("meta"):
        wanted = {name: _their_names(name, config) for name in model_class(config)(config).state_dict()}
    if "pred_layer.proj.weight" in theirs:  # Of two tied weights, safetensors keeps either.
        theirs = {"transformer.embeddings.weight": theirs["pred_layer.proj.weight"]} | theirs
    prefix = _ENCODER_PREFIXES[config.layout]
    if not any(name.startswith(prefix) for name in theirs):  # An encoder that was saved by itself has no prefix.
        theirs = {prefix + name: tensor for name, tensor in theirs.items()}
    if missing := [name for names in wanted.values() for name in names if name not in theirs]:
        raise UserError(f"This model lacks {missing[0]}. Copy or save it again.")
    ours = {
        name: (torch.cat([theirs[part] for part in names]) if len(names) > 1 else theirs[names[0]]).float()
        for name, names in wanted.items()
    }
    if config.layout in _WITH_TOKEN_TYPES:  # Every token has type 0, so the positions can carry that row.
        ours[_POSITIONS] = ours[_POSITIONS][-config.max_len :] + theirs[_TOKEN_TYPES][0]
    return ours
