"""A Hugging Face model folder. Weights are safetensors; a pickle is never opened."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from xlm_models.errors import UserError
from xlm_models.heads import MaskedLM
from xlm_models.huggingface.config import from_hf_config, to_hf_config
from xlm_models.huggingface.tokenizer import from_hf_tokenizer, to_hf_tokenizer, to_hf_tokenizer_config
from xlm_models.huggingface.weights import from_hf_weights, to_hf_weights
from xlm_models.tokenizers.unigram import UnigramTokenizer

_INDEX = "model.safetensors.index.json"
FILE_PATTERNS = ["config.json", "tokenizer.json", "model*.safetensors", _INDEX]


def save_folder(model: MaskedLM, tokenizer: UnigramTokenizer, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(to_hf_weights(model.config, model.state_dict()), folder / "model.safetensors", {"format": "pt"})
    (folder / _INDEX).unlink(missing_ok=True)  # It would point at the shards of a model that was here before.
    for name, content, indent in [
        ("tokenizer.json", to_hf_tokenizer(tokenizer), None),
        ("tokenizer_config.json", to_hf_tokenizer_config(model.config.max_len), 2),
        ("config.json", to_hf_config(model.config), 2),
    ]:
        (folder / name).write_text(json.dumps(content, ensure_ascii=False, indent=indent), encoding="utf-8")


def load_folder(folder: Path) -> tuple[MaskedLM, UnigramTokenizer]:
    config = from_hf_config(_read_json(folder / "config.json"))
    index = folder / _INDEX
    weights: dict[str, Tensor] = {}
    for name in set(_read_json(index)["weight_map"].values()) if index.exists() else ["model.safetensors"]:
        try:
            weights |= load_file(folder / name)
        except FileNotFoundError:
            raise UserError(
                f"{folder} has no {name}. Pickled weights are never loaded: save them as safetensors."
            ) from None
        except SafetensorError as error:
            raise UserError(f"{folder / name} is damaged ({error}). Copy or export it again.") from None
    model = MaskedLM.from_weights(config, from_hf_weights(config, weights))
    return model, from_hf_tokenizer(_read_json(folder / "tokenizer.json"))


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Save the model and its tokenizer into the same folder.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Copy or export it again.") from None
