"""Our config as a transformers `config.json`, in both directions."""

from typing import Any

from xlm_models.config import EncoderConfig, Layout
from xlm_models.errors import UserError

FIRST_POSITION = 2  # XLM-R counts positions from the padding id + 1.

_CLASSES: dict[Layout, tuple[str, str]] = {
    "xlm-r": ("xlm-roberta", "XLMRobertaForMaskedLM"),
    "xlm-r-xl": ("xlm-roberta-xl", "XLMRobertaXLForMaskedLM"),
    "modern": ("modernbert", "ModernBertForMaskedLM"),
}
_SHAPE = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
}
# What our encoder cannot vary. Each is also transformers' default.
_ROBERTA_FIXED = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_MODERN_FIXED = {"hidden_activation": "gelu", "classifier_activation": "gelu", "decoder_bias": True} | dict.fromkeys(
    ["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], False
)
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


def to_hf_config(config: EncoderConfig) -> dict[str, Any]:
    model_type, architecture = _CLASSES[config.layout]
    common = {theirs: getattr(config, ours) for ours, theirs in _SHAPE.items()} | {
        "model_type": model_type,
        "architectures": [architecture],
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    return common | (_to_modern(config) if config.modern else _to_roberta(config))


def from_hf_config(theirs: dict[str, Any]) -> EncoderConfig:
    layouts = {model_type: layout for layout, (model_type, _) in _CLASSES.items()}
    if theirs.get("model_type") not in layouts:
        raise UserError(f"This model's type is {theirs.get('model_type')}. Use one of: {', '.join(layouts)}.")
    layout = layouts[theirs["model_type"]]
    fixed, convert = (_MODERN_FIXED, _from_modern) if layout == "modern" else (_ROBERTA_FIXED, _from_roberta)
    for key, value in (fixed | {"tie_word_embeddings": True, "pad_token_id": 1}).items():
        if theirs.get(key, value) != value:
            raise UserError(f"This model has {key}={theirs[key]!r}, and only {value!r} is supported.")
    try:
        return EncoderConfig(**{ours: theirs[name] for ours, name in _SHAPE.items()}, **convert(theirs), layout=layout)
    except KeyError as error:
        raise UserError(f"This model's config.json lacks {error}. Save it again with transformers 5.") from None


def _to_roberta(config: EncoderConfig) -> dict[str, Any]:
    return _ROBERTA_FIXED | {
        "hidden_dropout_prob": config.dropout,
        "attention_probs_dropout_prob": config.dropout,
        "layer_norm_eps": config.norm_eps,
        "max_position_embeddings": config.max_len + FIRST_POSITION,
        "type_vocab_size": 1,
    }


def _from_roberta(theirs: dict[str, Any]) -> dict[str, Any]:
    max_len = theirs["max_position_embeddings"] - FIRST_POSITION
    return {"max_len": max_len, "dropout": theirs["hidden_dropout_prob"], "norm_eps": theirs["layer_norm_eps"]}


def _to_modern(config: EncoderConfig) -> dict[str, Any]:
    thetas = {_GLOBAL: config.rope_theta, _LOCAL: config.local_rope_theta}
    return _MODERN_FIXED | {
        **dict.fromkeys(["attention_dropout", "embedding_dropout", "mlp_dropout"], config.dropout),
        "norm_eps": config.norm_eps,
        "max_position_embeddings": config.max_len,
        "layer_types": [_LOCAL if index in config.local_layers else _GLOBAL for index in range(config.layers)],
        "local_attention": config.local_window,
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()},
        "cls_token_id": 0,
        "sep_token_id": 2,
    }


def _from_modern(theirs: dict[str, Any]) -> dict[str, Any]:
    rope = theirs["rope_parameters"]
    if scaled := {rope[kind]["rope_type"] for kind in (_GLOBAL, _LOCAL)} - {"default"}:
        raise UserError(f"This model has RoPE of type {scaled.pop()}, and only the default is supported.")
    return {
        "max_len": theirs["max_position_embeddings"],
        "dropout": theirs["attention_dropout"],
        "norm_eps": theirs["norm_eps"],
        "local_layers": tuple(index for index, kind in enumerate(theirs["layer_types"]) if kind == _LOCAL),
        "local_window": theirs["local_attention"],
        "rope_theta": rope[_GLOBAL]["rope_theta"],
        "local_rope_theta": rope[_LOCAL]["rope_theta"],
    }
