"""The JSON files of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

from xlm_models.errors import UserError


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
