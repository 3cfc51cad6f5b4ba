"""The JSON files and the weights' files of a Hugging Face folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from xlm_models.errors import UserError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"  # It lists the shards of large weights.
MODULES = "modules.json"  # It lists the parts of a sentence-transformers model.


class Unsupported(UserError):
    """The folder is not damaged, but holds a kind of model or tokenizer that only transformers can run."""


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    path.write_text(json.dumps(content, ensure_ascii=False, indent=indent), encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Save the model and its tokenizer into the same folder.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Copy or export it again.") from None


def weight_files(folder: Path) -> list[Path]:
    """Return the safetensors files that the folder should have."""
    if not (folder / INDEX).exists():
        return [folder / WEIGHTS]
    shard_of_tensor = read_json(folder / INDEX)["weight_map"]
    return [folder / name for name in sorted(set(shard_of_tensor.values()))]


def weight_names(folder: Path) -> set[str] | None:
    """Return the names of the tensors, from the files' headers alone. None means that the files are not there."""
    files = weight_files(folder)
    if not all(file.exists() for file in files):
        return None
    names: set[str] = set()
    for file in files:
        with reading_weights(file), safe_open(file, "numpy") as opened:
            names.update(opened.keys())
    return names


@contextmanager
def reading_weights(file: Path) -> Iterator[None]:
    """Explain a safetensors file that is missing or damaged."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(
            f"{file.parent} has no {file.name}. Pickled weights are never loaded: save them as safetensors."
        ) from None
    except SafetensorError as error:
        raise UserError(f"{file} is damaged ({error}). Copy or export it again.") from None
