"""The schema of a pretraining job. Settings are checked here, once."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from xlm_models.config import OBJECTIVES, SIZES, Objective, VocabularyKind
from xlm_platform.settings.base import BaseJob, Bitext, Source, Sources
from xlm_platform.settings.fields import (
    KIND,
    NOT_EMPTY,
    NUMBER,
    SCHEDULE,
    Alpha,
    Code,
    Codes,
    Count,
    Fraction,
    MaskRate,
    Number,
    Positive,
    Rows,
    Section,
    Text,
    Whole,
    listed,
)
from xlm_platform.settings.places import check_places, lowest, offset
from xlm_platform.settings.search import Search

# Where a recipe departs from the defaults below, which are XLM-R's.
RECIPE_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "xlm": {
        "data": {"alpha": 0.7, "unit": "lines"},
        "vocab": {"kind": "bpe", "alpha": 0.5},
        "model": {"language_embeddings": True},
        "train": {"seq_len": 256, "clip_norm": 5.0, "weight_decay": 0.0, "patience": 10},
    }
}


class Data(Section):
    text: Annotated[list[Source], BeforeValidator(listed), Field(min_length=1)]
    valid: Sources = Field(default=[])
    parallel: Annotated[list[Bitext], BeforeValidator(lambda value: listed(value) or [])] = Field(default=[])
    languages: Codes = None
    max_languages: Count | None = None
    aliases: dict[Text, Code] = Field(default={})
    alpha: Annotated[Annotated[Alpha, NUMBER] | Annotated[dict[str, Alpha], NOT_EMPTY, SCHEDULE], KIND] = 0.3
    unit: Literal["tokens", "lines"] = "tokens"
    weights: dict[Code, Positive] = Field(default={})
    join_at: dict[Code, Text] = Field(default={})
    max_passes: Positive | None = None
    max_bytes: Annotated[Annotated[Count, NUMBER] | Annotated[dict[Code, Count], SCHEDULE], KIND] | None = None
    held_out_share: Annotated[Positive, Field(le=0.5)] = 0.05
    held_out_bytes: Annotated[Count, Field(le=1 << 24)] = 1 << 17
    check_text: bool = True  # Whether work that has begun is refused once its raw text has changed.

    def codes_named(self) -> dict[str, list[str]]:
        settings = {key: getattr(self, key) for key in ("languages", "weights", "join_at", "max_bytes")}
        return {key: list(value) for key, value in settings.items() if isinstance(value, list | dict)}

    def alias(self, code: str) -> str:
        return self.aliases.get(code, code)

    @model_validator(mode="after")
    def _aliases_are_final(self) -> Self:
        for key, codes in [("aliases", self.aliases.values()), ("languages", self.languages or ())]:
            if renamed := [code for code in codes if self.alias(code) != code]:
                raise ValueError(
                    f"data.{key} has {renamed[0]}, which data.aliases renames; write {self.alias(renamed[0])}"
                )
        return self


class Vocab(Section):
    kind: VocabularyKind = "unigram"
    size: Annotated[Count, Field(le=1 << 22)] | None = None  # Default: 32,000, or as many as the text can fill.
    alpha: Alpha = 0.3
    sample_bytes: Annotated[Count, Field(le=15 * 10**8)] | None = None
    codes: Text | None = None
    origin: Text | None = Field(default=None, alias="from")
    extend: Annotated[Count, Field(le=1 << 20)] | None = None
    trim: bool = False


class ModelSettings(Section):
    origin: Text | None = Field(default=None, alias="from")
    size: str = "base"
    layers: Annotated[Count, Field(le=1000)] | None = None
    width: Annotated[Count, Field(le=1 << 16)] | None = None
    heads: Count | None = None
    parameters: Count | None = None  # In place of the width.
    dropout: Fraction | None = None
    init: Literal["normal", "unigram", "languages"] | None = None
    local_attention: Whole | None = None  # The window of the local layers; 0 for none.
    language_embeddings: bool = False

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
    objectives: Annotated[dict[Objective, Number], Field(min_length=1)] = Field(default={"mlm": 1})
    steps: Annotated[Count, Field(le=10**8)] = 100_000
    batch_size: Annotated[Annotated[Rows, NUMBER] | Annotated[dict[str, Rows], NOT_EMPTY, SCHEDULE], KIND] = 256
    seq_len: Annotated[Count, Field(ge=8, le=1 << 15)] = 512
    lr: Annotated[Annotated[Positive, NUMBER] | Annotated[dict[str, Number], NOT_EMPTY, SCHEDULE], KIND] | None = None
    mask_rate: (
        Annotated[Annotated[MaskRate, NUMBER] | Annotated[dict[str, MaskRate], NOT_EMPTY, SCHEDULE], KIND] | None
    ) = None
    mask_alpha: Alpha = 0.0
    optimizer: Literal["adamw", "muon"] | None = None
    warmup_steps: Whole | None = None
    weight_decay: Number = 0.01
    clip_norm: Positive = 1.0
    seed: Annotated[Whole, Field(lt=1 << 63)] = 0
    log_every: Count = 20
    valid_every: Count = 1000
    valid_tokens: Count = 8192
    patience: Whole = 0
    watch: Codes = None
    final_model: Literal["auto", "last", "best"] = "auto"
    checkpoint_every: Count = 1000
    keep_checkpoints: Count = 3
    micro_batch: Count | None = None
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    compile: bool | None = None
    activation_checkpointing: bool = False
    sharded: bool | None = None

    @field_validator("objectives")
    @classmethod
    def _in_use(cls, weights: dict[Objective, float]) -> dict[Objective, float]:
        if not any(weights.values()):
            raise ValueError("should give some objective a weight above 0")
        return {name: weights[name] for name in OBJECTIVES if weights.get(name)}

    @model_validator(mode="after")
    def _rates_agree(self) -> Self:
        if isinstance(self.lr, dict) and not any(self.lr.values()):
            raise ValueError("train.lr is zero throughout")
        if self.warmup_steps is not None and isinstance(self.lr, dict):
            raise ValueError("train.lr is a schedule, so write the warm-up into it and leave out train.warmup_steps")
        if self.warmup_steps is not None and self.warmup_steps > self.steps:
            raise ValueError(f"train.warmup_steps ({self.warmup_steps}) is more than train.steps ({self.steps})")
        return self


class Evaluate(Section):
    """Measures taken during pretraining."""

    retrieval: Text | None = None
    probe: Text | None = None
    bits_per_byte: bool = False
    every: Count | None = None  # Default: at each validation.
    layer: Whole | None = None
    languages: Codes = None
    max_examples: Annotated[Count, Field(le=100_000)] = 200


class Job(BaseJob):
    recipe: Literal["xlm-r", "xlm", "modern"] = "xlm-r"
    data: Data
    vocab: Vocab = Vocab()
    model: ModelSettings = ModelSettings()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    search: Search = Search()

    @model_validator(mode="after")
    def _with_defaults(self) -> Self:
        """They stay marked as not set, so that they change with the settings that they follow from."""
        implied: dict[str, dict[str, Any]] = {
            "evaluate": {"bits_per_byte": True} if self.model.origin else {},
            "vocab": {"kind": "bpe"} if self.vocab.codes else {},
            "train": {"objectives": {"mlm": 1.0, "tlm": 1.0}} if self.data.parallel else {},
        }
        for name, defaults in [*RECIPE_DEFAULTS.get(self.recipe, {}).items(), *implied.items()]:
            section = getattr(self, name).model_copy()
            vars(section).update({key: value for key, value in defaults.items() if key not in section.model_fields_set})
            vars(self)[name] = section
        return self

    @model_validator(mode="after")
    def _schedules_fit(self) -> Self:
        train, data = self.train, self.data
        written = {"train.lr": train.lr, "train.mask_rate": train.mask_rate, "train.batch_size": train.batch_size}
        places = {
            key: list(own) for key, own in (written | {"data.alpha": data.alpha}).items() if isinstance(own, dict)
        }
        for key, own in (places | {f"data.join_at.{code}": [place] for code, place in data.join_at.items()}).items():
            try:
                check_places(own, train.steps)
            except ValueError as error:
                raise ValueError(f"{key} {error}") from None
        if never := [code for code, place in data.join_at.items() if round(offset(place, train.steps)) >= train.steps]:
            raise ValueError(f"data.join_at lets {never[0]} join only when the run is over")
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if "tlm" in self.train.objectives and not self.data.parallel:
            raise ValueError("train.objectives has tlm, which needs bitext in data.parallel")
        if self.vocab.codes and (self.vocab.kind != "bpe" or self.vocab.size):
            raise ValueError("vocab.codes makes a BPE vocabulary of its own size; leave out vocab.kind and vocab.size")
        if self.model.parameters and (self.model.width or self.model.heads or self.model.origin):
            raise ValueError("model.parameters decides the width; leave out model.width, model.heads and model.from")
        if self.model.init and self.model.origin:
            raise ValueError("model.init makes new weights, and model.from brings its own; leave one out")
        if self.search.score in ("retrieval", "probe") and not getattr(self.evaluate, self.search.score):
            raise ValueError(f"search.score={self.search.score} needs its data in evaluate.{self.search.score}")
        if (self.vocab.extend or self.vocab.trim) and not (self.model.origin or self.vocab.origin):
            raise ValueError("vocab.extend and vocab.trim change the vocabulary of model.from, which is not given")
        if (self.evaluate.every or 0) % self.train.valid_every:
            raise ValueError(f"evaluate.every should be a multiple of train.valid_every ({self.train.valid_every})")
        if sum(map(bool, (self.vocab.codes, self.vocab.origin, self.model.origin))) > 1:
            raise ValueError("vocab.codes, vocab.from and model.from each bring a vocabulary; give one of them")
        self.cluster.check_rows(lowest(self.train.batch_size))
        if self.model.origin and "recipe" not in self.model_fields_set:
            return self  # The recipe will be that model's, and the job is checked again then.
        if self.recipe != "xlm" and ("clm" in self.train.objectives or self.model.language_embeddings):
            raise ValueError(
                f"{'model.language_embeddings' if self.model.language_embeddings else 'clm'} needs recipe: xlm"
            )
        _, width, heads = self.model.shape
        if self.recipe == "modern" and width // heads % 2:
            raise ValueError(f"RoPE needs heads of even width, and {heads} heads in {width} have {width // heads}")
        if self.recipe != "modern" and self.model.local_attention:
            raise ValueError("model.local_attention needs recipe: modern")
        if self.model.local_attention == 1:
            raise ValueError("model.local_attention of 1 lets a token see only itself; use 2 or more, or 0 for none")
        return self

    def flat(self) -> dict[str, Any]:
        """With the model's shape spelled out."""
        return super().flat() | dict(zip(("model.layers", "model.width", "model.heads"), self.model.shape, strict=True))
