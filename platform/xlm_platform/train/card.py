"""The model card of an exported folder."""

import json
import re

from xlm_models.config import EncoderConfig
from xlm_models.tokenizers import Tokenizer
from xlm_models.tokenizers.bpe import BpeTokenizer
from xlm_platform.stream.plan import Plan
from xlm_platform.train.checkpoint import Record

_CARRIED = """
The tokenizer is XLM's, with word segmenters for Chinese and Thai, and it keeps joiners and marks. transformers' own
`XLMTokenizer` would give other ids, so this folder carries the code. It needs sacremoses, rjieba and pythainlp.
"""
_PLAIN = "\nThe tokenizer needs sacremoses, and composed (NFC) text, which is what the model was trained on.\n"
_UNIGRAM = "\nLoad the tokenizer with `AutoTokenizer`, which keeps the normalisation that the model was trained with.\n"


def model_card(config: EncoderConfig, tokenizer: Tokenizer, record: Record | None, lang: str | None) -> str:
    # The hub takes only ISO 639 codes under `language`.
    languages = sorted(
        {
            match[0]
            for code in (record.plan.codes if record and record.plan else [])
            if (match := re.match(r"[a-z]{2,3}(?![a-z])", code))
        }
    )
    return "\n".join(
        [
            "---",
            "library_name: transformers",
            *([] if config.causal or config.languages or config.task else ["pipeline_tag: fill-mask"]),
            *([f"language: {json.dumps(languages)}"] if languages else []),
            "---",
            "",
            f"# Multilingual model for {config.task.kind}" if config.task else "# Multilingual language model",
            "",
            f"The {config.layout} layout with {config.layers} layers of width {config.width}, a vocabulary of "
            f"{config.vocab_size:,} and {config.parameters:,} parameters. It takes up to {config.max_len} tokens.",
            _usage(config, tokenizer, lang),
            *(_training(record, record.plan) if record and record.plan else []),
        ]
    )


def _usage(config: EncoderConfig, tokenizer: Tokenizer, lang: str | None) -> str:
    carried = isinstance(tokenizer, BpeTokenizer) and tokenizer.words.all_scripts
    head = (
        "MaskedLM" if not config.task else f"{'Token' if config.task.kind == 'tagging' else 'Sequence'}Classification"
    )
    code = [
        f"from transformers import AutoModelFor{head}, AutoTokenizer",
        "",
        f'tokenizer = AutoTokenizer.from_pretrained("PATH_OR_HUB_NAME"{", trust_remote_code=True" * carried})',
        f'model = AutoModelFor{head}.from_pretrained("PATH_OR_HUB_NAME")',
        'inputs = tokenizer("Habari ya asubuhi.", return_tensors="pt")',
    ]
    notes = _CARRIED if carried else _PLAIN if tokenizer.kind == "bpe" else _UNIGRAM
    if lang:
        code.append('inputs["langs"] = inputs["input_ids"] * 0 + model.config.lang2id[LANGUAGE]')
        notes += f"\n**Without `langs`, as in the pipelines, all text is read as {_as_text(lang)}.**\n"
    if "clm" in config.objectives:
        notes += "\nTo continue text, use `xlm generate`. transformers' `generate` is no CLM decoding for XLM.\n"
    return "\n".join(["", "```python", *code, "logits = model(**inputs).logits", "```", notes])


def _training(record: Record, plan: Plan) -> list[str]:
    tokens = plan.tokens_before(record.step)
    lines = [
        "## Training",
        "",
        f"Pretrained with xlm-platform for {record.step:,} steps of {' + '.join(plan.objectives).upper()}, on "
        f"{sum(tokens.values()):,} tokens (data digest `{record.corpus_digest}`). It reflects what that text holds.",
        "Losses are in nats a target on held-out text. Masking takes 15% of the tokens, and corrupts them 80/10/10.",
        "",
        "| text | share of tokens | objective | loss | unigram loss | accuracy |",
        "|---|--:|---|--:|--:|--:|",
    ]
    for name, count in tokens.items():
        scores = [(objective, own[name]) for objective, own in record.valid.items() if name in own]
        cells = [f"{objective} | {s.loss:.2f} | {s.unigram_loss:.2f} | {s.accuracy:.1%}" for objective, s in scores]
        lines += [f"| {_as_text(name)} | {count / sum(tokens.values()):.2%} | {own} |" for own in cells or [" | | | "]]
    return [*lines, ""]


def _as_text(name: str) -> str:
    return re.sub(r"[^\w-]", lambda match: f"&#{ord(match[0])};", name)
