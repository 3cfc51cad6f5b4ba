"""A Hugging Face folder as an MLflow model, with the code that runs it and no pickle."""

import warnings
from importlib.metadata import version
from pathlib import Path

import xlm_models
from xlm_models.config import VocabularyKind

_MODEL_REQUIREMENTS = ("torch", "numpy", "pyarrow", "safetensors", "sentencepiece", "protobuf")


def save_pyfunc(exported: Path, width: int, vocabulary: VocabularyKind, target: Path) -> None:
    import mlflow.pyfunc
    import numpy as np
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec

    from xlm_models.tokenizers.bpe import WORD_PACKAGES

    warnings.filterwarnings("ignore", ".*An input example was not provided")  # The signature is given.
    mlflow.pyfunc.save_model(
        str(target),
        loader_module="xlm_models.inference",
        data_path=str(exported),
        code_paths=[str(Path(xlm_models.__file__).parent)],
        pip_requirements=[
            f"{name}=={version(name).partition('+')[0]}"
            for name in (*_MODEL_REQUIREMENTS, *(WORD_PACKAGES if vocabulary == "bpe" else ()))
        ],
        signature=ModelSignature(
            Schema([ColSpec("string")]),
            Schema([TensorSpec(np.dtype("float32"), (-1, width))]),
            ParamSchema(
                [
                    ParamSpec("layer", "long", -1),
                    ParamSpec("truncate", "boolean", False),
                    ParamSpec("lang", "string", ""),
                ]
            ),
        ),
    )
