"""Our config as a transformers `config.json`, in both directions."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from xlm_models.config import EncoderConfig, Layout, Task
from xlm_models.huggingface.files import CONFIG, Unsupported, read_json, weight_names
from xlm_models.huggingface.modernbert import from_hf_attention, to_hf_attention
from xlm_models.tokenizers import SpecialIds

XLM_R_IDS = SpecialIds.xlm_r(250_002)


class _Family(NamedTuple):
    """How transformers knows a layout."""

    model_type: str
    stem: str  # Of its classes' names.
    language_model: str  # The end of the name of the class that has the language-model head.
    head_weight: str  # A weight that only that class has.


_FAMILIES: dict[Layout, _Family] = {
    "xlm": _Family("xlm", "XLM", "WithLMHeadModel", "pred_layer.proj.bias"),
    "xlm-r": _Family("xlm-roberta", "XLMRoberta", "ForMaskedLM", "lm_head.dense.weight"),
    "xlm-r-xl": _Family("xlm-roberta-xl", "XLMRobertaXL", "ForMaskedLM", "lm_head.dense.weight"),
    "modern": _Family("modernbert", "ModernBert", "ForMaskedLM", "decoder.bias"),
}
_SHAPE = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
}
_XLM_SHAPE = {"vocab_size": "vocab_size", "layers": "n_layers", "width": "emb_dim", "heads": "n_heads"}
# What our encoder cannot vary. Each is also transformers' default.
_ROBERTA_FIXED: dict[str, Any] = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_XLM_FIXED: dict[str, Any] = {"gelu_activation": True, "sinusoidal_embeddings": False, "asm": False, "is_encoder": True}
_MODERN_FIXED: dict[str, Any] = {
    "hidden_activation": "gelu",
    "classifier_activation": "gelu",
    "decoder_bias": True,
} | dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], False)


def first_position(pad: int) -> int:
    """XLM-R counts positions from the padding id + 1."""
    return pad + 1


def to_hf_config(config: EncoderConfig, ids: SpecialIds = XLM_R_IDS) -> dict[str, Any]:
    shape = _XLM_SHAPE if config.layout == "xlm" else _SHAPE
    common = {theirs: getattr(config, ours) for ours, theirs in shape.items()} | {
        "model_type": _FAMILIES[config.layout].model_type,
        "architectures": [_architecture(config)],
        "tie_word_embeddings": True,
        "bos_token_id": ids.bos,
        "pad_token_id": ids.pad,
        "eos_token_id": ids.eos,
        "pretraining_objectives": list(config.objectives),  # Ours. transformers keeps it and does not read it.
    }
    return (
        common | {"xlm": _to_xlm, "modern": _to_modern}.get(config.layout, _to_roberta)(config, ids) | _to_task(config)
    )


def _architecture(config: EncoderConfig) -> str:
    family = _FAMILIES[config.layout]
    if config.task:
        return f"{family.stem}For{'Token' if config.task.kind == 'tagging' else 'Sequence'}Classification"
    return family.stem + ("Model" if config.headless else family.language_model)


def _to_task(config: EncoderConfig) -> dict[str, Any]:
    if not config.task:
        return {}
    return label_settings(config.task) | dict.fromkeys(["classifier_dropout", "summary_first_dropout"], config.dropout)


def label_settings(task: Task) -> dict[str, Any]:
    """Return the keys that describe a task's labels, which are the same for every type of model."""
    return {
        "id2label": dict(enumerate(task.labels)),
        "label2id": {label: index for index, label in enumerate(task.labels)},
        "problem_type": "regression" if task.kind == "regression" else None,
    }


def from_hf_task(theirs: dict[str, Any]) -> Task | None:
    """Return the task of any type of model. One that gives several answers for a text has none that we know."""
    [architecture, *_] = theirs.get("architectures") or [""]
    names = theirs.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    labels = tuple(names[index] for index in sorted(names, key=int))
    if architecture.endswith("ForTokenClassification"):
        return Task("tagging", labels)
    if not architecture.endswith("ForSequenceClassification"):
        return None
    if len(labels) == 1:
        return Task("regression", labels)
    has_one_answer = theirs.get("problem_type") in (None, "single_label_classification")
    return Task("classification", labels) if has_one_answer else None


def read_config(folder: Path) -> EncoderConfig:
    """The weights tell whether there is a language-model head. Until they are fetched, the class's name does."""
    theirs = read_json(folder / CONFIG)
    config = from_hf_config(theirs)
    if config.task:
        return config
    family = _FAMILIES[config.layout]
    if (names := weight_names(folder)) is not None:
        return replace(config, headless=family.head_weight not in names)
    [architecture, *_] = theirs.get("architectures") or [family.language_model]
    return replace(config, headless=not architecture.endswith(family.language_model))


def from_hf_config(theirs: dict[str, Any]) -> EncoderConfig:
    layouts = {family.model_type: layout for layout, family in _FAMILIES.items()}
    if theirs.get("model_type") not in layouts:
        raise Unsupported(f"This model's type is {theirs.get('model_type')}. Use one of: {', '.join(layouts)}.")
    layout = layouts[theirs["model_type"]]
    fixed, shape, convert = {
        "xlm": (_XLM_FIXED, _XLM_SHAPE, _from_xlm),
        "modern": (_MODERN_FIXED, _SHAPE, _from_modern),
    }.get(layout, (_ROBERTA_FIXED, _SHAPE, _from_roberta))
    for key, value in (fixed | {"tie_word_embeddings": True}).items():
        if theirs.get(key, value) != value:
            raise Unsupported(f"This model has {key}={theirs[key]!r}, and only {value!r} is supported.")
    objectives = tuple(theirs.get("pretraining_objectives", ["clm" if theirs.get("causal") else "mlm"]))
    try:
        settings = {ours: theirs[name] for ours, name in shape.items()} | convert(theirs)
    except KeyError as error:
        raise Unsupported(f"This model's config.json lacks {error}. Save it again with transformers.") from None
    task = from_hf_task(theirs)
    if task and theirs.get("classifier_pooling", "cls") != "cls":
        raise Unsupported("This model classifies by the mean of its states, and only the first token's is supported.")
    return EncoderConfig(**settings, layout=layout, objectives=objectives, task=task)


def _to_xlm(config: EncoderConfig, ids: SpecialIds) -> dict[str, Any]:
    return _XLM_FIXED | {
        **dict.fromkeys(["dropout", "attention_dropout"], config.dropout),
        "layer_norm_eps": config.norm_eps,
        "max_position_embeddings": config.max_len,
        "embed_init_std": config.width**-0.5,
        "causal": config.causal,
        "use_lang_emb": bool(config.languages),
        "n_langs": max(1, len(config.languages)),
        "lang2id": {code: row for row, code in enumerate(config.languages)},
        "id2lang": dict(enumerate(config.languages)),
        # Version 4 reads these, and version 5 takes them for other names of bos_token_id and so on.
        "bos_index": ids.bos,
        "eos_index": ids.eos,
        "pad_index": ids.pad,
        "unk_index": ids.unk,
        **dict.fromkeys(["mask_index", "mask_token_id"], ids.mask),
    }


def _from_xlm(theirs: dict[str, Any]) -> dict[str, Any]:
    embedded = theirs["use_lang_emb"] and theirs["n_langs"] > 1
    return {
        "ffn_width": 4 * theirs["emb_dim"],
        "max_len": theirs["max_position_embeddings"],
        "dropout": theirs["dropout"],
        "norm_eps": theirs["layer_norm_eps"],
        "languages": tuple(sorted(theirs["lang2id"], key=theirs["lang2id"].get)) if embedded else (),
    }


def _to_roberta(config: EncoderConfig, ids: SpecialIds) -> dict[str, Any]:
    return _ROBERTA_FIXED | {
        "hidden_dropout_prob": config.dropout,
        "attention_probs_dropout_prob": config.dropout,
        "layer_norm_eps": config.norm_eps,
        "max_position_embeddings": config.max_len + first_position(ids.pad),
        "type_vocab_size": 1,
    }


def _from_roberta(theirs: dict[str, Any]) -> dict[str, Any]:
    max_len = theirs["max_position_embeddings"] - first_position(theirs["pad_token_id"])
    return {"max_len": max_len, "dropout": theirs["hidden_dropout_prob"], "norm_eps": theirs["layer_norm_eps"]}


def _to_modern(config: EncoderConfig, ids: SpecialIds) -> dict[str, Any]:
    return _MODERN_FIXED | {
        **dict.fromkeys(["attention_dropout", "embedding_dropout", "mlp_dropout"], config.dropout),
        **to_hf_attention(config),
        "norm_eps": config.norm_eps,
        "max_position_embeddings": config.max_len,
        "cls_token_id": ids.bos,
        "sep_token_id": ids.eos,
    }


def _from_modern(theirs: dict[str, Any]) -> dict[str, Any]:
    return from_hf_attention(theirs) | {
        "max_len": theirs["max_position_embeddings"],
        "dropout": theirs["attention_dropout"],
        "norm_eps": theirs["norm_eps"],
    }
