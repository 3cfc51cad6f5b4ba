"""The model card of an exported folder."""

import json
import re

from xlm_models.config import EncoderConfig
from xlm_platform.train.checkpoint import Record

_USAGE = """
```python
from transformers import pipeline

fill = pipeline("fill-mask", model="PATH_OR_HUB_NAME")
fill("Habari ya <mask>.")
```

Load the tokenizer with `AutoTokenizer`, which keeps the normalisation that the model was trained with.
"""


def model_card(config: EncoderConfig, record: Record | None) -> str:
    # The hub takes only ISO 639 codes under `language`.
    languages = sorted(
        {
            match[0]
            for code in (record.plan.codes if record else [])
            if (match := re.match(r"[a-z]{2,3}(?![a-z])", code))
        }
    )
    return "\n".join(
        [
            "---",
            "library_name: transformers",
            "pipeline_tag: fill-mask",
            *([f"language: {json.dumps(languages)}"] if languages else []),
            "---",
            "",
            "# Multilingual masked language model",
            "",
            f"The {config.layout} layout with {config.layers} layers of width {config.width}, a vocabulary of "
            f"{config.vocab_size:,} and {config.parameters:,} parameters. It takes up to {config.max_len} tokens.",
            _USAGE,
            *(_training(record) if record else []),
        ]
    )


def _training(record: Record) -> list[str]:
    plan, rows = record.plan, record.plan.rows_before(record.step)
    lines = [
        "## Training",
        "",
        f"Pretrained with xlm-platform for {record.step:,} steps, on {rows.sum() * plan.seq_len:,} tokens "
        f"(data digest `{record.corpus_digest}`). It reflects whatever that text holds.",
        "Losses are in nats a target on held-out text, with 15% of the tokens as targets, corrupted 80/10/10.",
        "",
        "| language | share of tokens | loss | unigram loss | accuracy |",
        "|---|--:|--:|--:|--:|",
    ]
    for code, share in zip(plan.codes, rows / rows.sum(), strict=True):
        score = record.valid.get(code)
        cells = f"{score.loss:.2f} | {score.unigram_loss:.2f} | {score.accuracy:.1%}" if score else " | | "
        as_text = re.sub(r"[^\w-]", lambda match: f"&#{ord(match[0])};", code)
        lines.append(f"| {as_text} | {share:.2%} | {cells} |")
    return [*lines, ""]
