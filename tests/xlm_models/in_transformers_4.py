"""Load folders in transformers 4, and store what it makes of some texts. It runs in a process of its own.

The argument is a folder with `texts.json` and a folder for each model under `exports`. The results go to `results.pt`,
and what transformers saves of each model goes under `saved`.
"""

import json
import sys
from pathlib import Path

import torch
import transformers


def read(folder, texts):
    """Return the model, its tokenizer, and their outputs. The tests call this under transformers 5 too."""
    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    head = architecture.partition("For")[2] or "MaskedLM"
    model, report = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder, output_loading_info=True)
    is_carried = (folder / "pieces.json").exists()
    options = {"trust_remote_code": True} if is_carried else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        outputs = {
            "report": [name for names in report.values() for name in names],
            "labels": list(model.config.id2label.values()),
            "inputs": dict(inputs),
            "pair": dict(tokenizer(texts[1], texts[2], truncation=True, return_tensors="pt")),
            "logits": model(**inputs).logits,
            "logits_without_mask": model(inputs["input_ids"]).logits,
        }
    return model, tokenizer, outputs


def main(root):
    assert transformers.__version__.startswith("4.57."), transformers.__version__
    texts = json.loads((root / "texts.json").read_text())
    results = {}
    for folder in (root / "exports").iterdir():
        try:
            model, tokenizer, results[folder.name] = read(folder, texts)
        except Exception as error:
            results[folder.name] = {"error": repr(error)}
            continue
        model.save_pretrained(root / "saved" / folder.name)
        tokenizer.save_pretrained(root / "saved" / folder.name)
    torch.save(results, root / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
