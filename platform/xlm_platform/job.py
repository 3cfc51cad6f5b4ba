"""The job file's schema. Settings are checked here, once."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from xlm_models.config import SIZES, EncoderConfig, Layout


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


Count = Annotated[int, BeforeValidator(_no_bool), Field(gt=0)]
Whole = Annotated[int, BeforeValidator(_no_bool), Field(ge=0)]
Number = Annotated[float, BeforeValidator(_no_bool), Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(lt=1)]
Alpha = Annotated[Number, Field(le=1)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Source(Section):
    path: Text
    language: Text | None = None  # Default: from each file's name.

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Source) else {"path": str(value or "")}


class Data(Section):
    text: Annotated[list[Source], BeforeValidator(_listed), Field(min_length=1)]
    languages: Annotated[Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(_listed)] = None
    alpha: Alpha = 0.3
    unit: Literal["tokens", "lines"] = "tokens"
    held_out_share: Annotated[Positive, Field(le=0.5)] = 0.05
    held_out_bytes: Annotated[Count, Field(le=1 << 24)] = 1 << 17


class Vocab(Section):
    size: Annotated[Count, Field(le=1 << 22)] | None = None  # Default: 32,000, or as many as the text can fill.
    alpha: Alpha = 0.3
    sample_bytes: Annotated[Count, Field(le=2 * 10**9)] | None = None


class Model(Section):
    size: str = "base"
    layers: Annotated[Count, Field(le=1000)] | None = None
    width: Annotated[Count, Field(le=1 << 16)] | None = None
    heads: Count | None = None
    dropout: Fraction = 0.1

    @field_validator("size")
    @classmethod
    def _known(cls, size: str) -> str:
        if size not in SIZES:
            raise ValueError(f"should be one of {', '.join(SIZES)}")
        return size

    @property
    def shape(self) -> tuple[int, int, int]:
        """Layers, width and heads. A width without heads gets heads of 64."""
        layers, width, heads = SIZES[self.size]
        if self.width not in (None, width):
            width, heads = self.width, max(1, self.width // 64)
        return self.layers or layers, width, self.heads or heads

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        _, width, heads = self.shape
        if width % heads:
            raise ValueError(f"a width of {width} cannot be split into {heads} heads; set model.heads to a divisor")
        return self


class Train(Section):
    objectives: Annotated[dict[Literal["mlm"], Positive], Field(min_length=1)] = {"mlm": 1}
    steps: Annotated[Count, Field(le=10**8)] = 100_000
    batch_size: Annotated[Count, Field(le=1 << 17)] = 256
    seq_len: Annotated[Count, Field(ge=8, le=1 << 15)] = 512
    lr: Positive | None = None
    warmup_steps: Whole | None = None
    weight_decay: Number = 0.01
    clip_norm: Positive = 1.0
    seed: Annotated[Whole, Field(lt=1 << 63)] = 0
    log_every: Count = 20
    valid_every: Count = 1000
    valid_tokens: Count = 8192
    checkpoint_every: Count = 1000
    keep_checkpoints: Count = 3
    micro_batch: Count | None = None
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    compile: bool | None = None
    activation_checkpointing: bool = False

    @model_validator(mode="after")
    def _warm_up_ends(self) -> Self:
        if self.warmup_steps is not None and self.warmup_steps > self.steps:
            raise ValueError(f"train.warmup_steps ({self.warmup_steps}) is more than train.steps ({self.steps})")
        return self


class Cluster(Section):
    workers: Count | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"


class Tracking(Section):
    uri: Text | None = None
    experiment: Text = "xlm"


class Job(Section):
    name: str = "run"
    storage: Text = "runs"
    recipe: Literal["xlm-r"] = "xlm-r"
    data: Data
    vocab: Vocab = Vocab()
    model: Model = Model()
    train: Train = Train()
    cluster: Cluster = Cluster()
    tracking: Tracking = Tracking()

    @field_validator("name")
    @classmethod
    def _is_a_folder_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[^/\\:\x00-\x1f]{0,79}", name):
            raise ValueError(
                "names the run's folder: start with a letter or digit, use no / \\ or :, and 80 characters at most"
            )
        if name.lower() in ("prepared", "logs", "mlflow.db", "mlflow-artifacts"):
            raise ValueError("is taken by the storage's own files; choose another")
        return name

    @model_validator(mode="after")
    def _a_row_for_each_worker(self) -> Self:
        if (self.cluster.workers or 1) > self.train.batch_size:
            raise ValueError(
                f"train.batch_size ({self.train.batch_size}) is less than one row for each of cluster.workers ({self.cluster.workers})"
            )
        return self

    def encoder(self, vocab_size: int) -> EncoderConfig:
        layers, width, heads = self.model.shape
        layout: Layout = "xlm-r-xl" if self.model.size == "xl" else "xlm-r"
        return EncoderConfig(
            vocab_size, layers, width, heads, 4 * width, self.train.seq_len, self.model.dropout, layout=layout
        )

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key, with the model's shape spelled out."""
        flat = {}
        for section, values in self.model_dump(mode="json").items():
            flat |= (
                {f"{section}.{key}": value for key, value in values.items()}
                if isinstance(values, dict)
                else {section: values}
            )
        return flat | dict(zip(("model.layers", "model.width", "model.heads"), self.model.shape, strict=True))
