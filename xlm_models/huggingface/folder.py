"""A Hugging Face model folder. Weights are safetensors; a pickle is never opened."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from xlm_models.errors import UserError
from xlm_models.heads import Model
from xlm_models.huggingface.config import CONFIG, read_config, to_hf_config
from xlm_models.huggingface.files import read_json, write_json
from xlm_models.huggingface.tokenizer import read_tokenizer, save_tokenizer
from xlm_models.huggingface.weights import from_hf_weights, to_hf_weights, with_default_language
from xlm_models.tasks import model_class
from xlm_models.tokenizers import Tokenizer

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def save_folder(model: Model, tokenizer: Tokenizer, folder: Path, lang: str | None = None) -> None:
    """`lang` is what a model with language embeddings reads when transformers is not told a language."""
    config, weights = to_hf_config(model.config, tokenizer.ids), model.state_dict()
    if lang:
        config["lang_id"] = model.config.language_row(lang)
        weights = with_default_language(weights, config["lang_id"])
    folder.mkdir(parents=True, exist_ok=True)
    save_file(to_hf_weights(model.config, weights, tokenizer.ids), folder / _WEIGHTS, {"format": "pt"})
    (folder / _INDEX).unlink(missing_ok=True)  # It would point at the shards of a model that was here before.
    save_tokenizer(tokenizer, model.config, folder)
    write_json(folder / CONFIG, config, indent=2)


def load_folder(folder: Path) -> tuple[Model, Tokenizer]:
    return load_model_from(folder), read_tokenizer(folder)


def load_model_from(folder: Path) -> Model:
    config = read_config(folder)
    return model_class(config).from_weights(config, from_hf_weights(config, _read_weights(folder)))


def _read_weights(folder: Path) -> dict[str, Tensor]:
    index = folder / _INDEX
    weights: dict[str, Tensor] = {}
    for name in set(read_json(index)["weight_map"].values()) if index.exists() else [_WEIGHTS]:
        try:
            weights |= load_file(folder / name)
        except FileNotFoundError:
            raise UserError(
                f"{folder} has no {name}. Pickled weights are never loaded: save them as safetensors."
            ) from None
        except SafetensorError as error:
            raise UserError(f"{folder / name} is damaged ({error}). Copy or export it again.") from None
    return weights
