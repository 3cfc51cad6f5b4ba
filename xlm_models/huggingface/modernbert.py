"""ModernBERT's attention settings in a `config.json`, which transformers 4 and 5 read from different keys.

Version 5 lists each layer's kind in `layer_types`, and the thetas of RoPE in `rope_parameters`. Version 4 ignores both
without a warning. It makes layers 0, n, 2n… global, and has a key for each theta.
"""

from typing import Any

from xlm_models.config import GLOBAL_PERIOD, GLOBAL_THETA, EncoderConfig, local_layers_between
from xlm_models.huggingface.files import Unsupported

_LOCAL = "sliding_attention"
_GLOBAL = "full_attention"
_PERIOD = "global_attn_every_n_layers"
# For each kind of layer: version 4's key for its theta, and both versions' default.
_THETAS = {_GLOBAL: ("global_rope_theta", GLOBAL_THETA), _LOCAL: ("local_rope_theta", 10_000.0)}
# Version 4 divides by the period, so a text in its place stops the loading. Version 5 does not read it.
_NO_PERIOD = "none: transformers 4 cannot express this model's layer_types, so load it with transformers 5"


def global_period(config: EncoderConfig) -> int | None:
    """Return the n for which just the layers 0, n, 2n… are global, or None if there is no such n."""
    for period in range(1, config.layers + 1):
        if local_layers_between(config.layers, period) == config.local_layers:
            return period
    return None


def to_hf_attention(config: EncoderConfig) -> dict[str, Any]:
    """Return the keys of both versions."""
    thetas = {_GLOBAL: config.rope_theta, _LOCAL: config.local_rope_theta}
    version_5 = {
        "layer_types": [_LOCAL if index in config.local_layers else _GLOBAL for index in range(config.layers)],
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()},
    }
    version_4: dict[str, Any] = {_PERIOD: global_period(config) or _NO_PERIOD}
    for kind, (key, _) in _THETAS.items():
        version_4[key] = thetas[kind]
    return {"local_attention": config.local_window, **version_5, **version_4}


def from_hf_attention(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of our config. Version 5's keys count where there are any, as they do in transformers 5."""
    if layer_types := hf_config.get("layer_types"):
        local_layers = tuple(index for index, kind in enumerate(layer_types) if kind == _LOCAL)
    else:
        local_layers = local_layers_between(hf_config["num_hidden_layers"], hf_config.get(_PERIOD, GLOBAL_PERIOD))
    global_theta = _theta(hf_config, _GLOBAL)
    return {
        "local_layers": local_layers,
        "local_window": hf_config["local_attention"],
        "rope_theta": global_theta,
        "local_rope_theta": _theta(hf_config, _LOCAL) or global_theta,  # Version 4 takes null to mean the global one.
    }


def _theta(hf_config: dict[str, Any], kind: str) -> float | None:
    """Return RoPE's theta for one kind of layer, from version 5's key, or else version 4's, or else the default."""
    by_kind = hf_config.get("rope_parameters") or {}
    scaling = hf_config.get("rope_scaling") or {}
    rope = (by_kind.get(kind) or {}) | scaling
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type != "default":
        raise Unsupported(f"This model has RoPE of type {rope_type}, and only the default is supported.")
    version_4_key, default = _THETAS[kind]
    return rope.get("rope_theta", hf_config.get(version_4_key, default))
