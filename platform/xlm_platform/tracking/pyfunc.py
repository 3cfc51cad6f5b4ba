"""A Hugging Face folder as an MLflow model, with the code that runs it and no pickle."""

import warnings
from importlib.metadata import version
from pathlib import Path

import xlm_models
from xlm_models.config import VocabularyKind

_MODEL_REQUIREMENTS = ("torch", "numpy", "pyarrow", "safetensors", "sentencepiece", "protobuf")


def save_pyfunc(exported: Path, width: int, vocabulary: VocabularyKind, target: Path) -> None:
    """Save the model in `exported` to `target`, as one that turns each text into a vector of `width` numbers."""
    import mlflow.pyfunc
    import numpy as np
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec

    from xlm_models.tokenizers.bpe import WORD_PACKAGES

    packages = list(_MODEL_REQUIREMENTS)
    if vocabulary == "bpe":
        packages += WORD_PACKAGES
    # What follows a `+` names a build, such as torch's for CPUs, which PyPI does not have.
    requirements = [f"{name}=={version(name).partition('+')[0]}" for name in packages]
    parameters = [
        ParamSpec("layer", "long", -1),
        ParamSpec("truncate", "boolean", False),
        ParamSpec("lang", "string", ""),
    ]
    signature = ModelSignature(
        inputs=Schema([ColSpec("string")]),
        outputs=Schema([TensorSpec(np.dtype("float32"), (-1, width))]),
        params=ParamSchema(parameters),
    )
    warnings.filterwarnings("ignore", ".*An input example was not provided")  # The signature is given.
    mlflow.pyfunc.save_model(
        str(target),
        loader_module="xlm_models.inference",
        data_path=str(exported),
        code_paths=[str(Path(xlm_models.__file__).parent)],
        pip_requirements=requirements,
        signature=signature,
    )
