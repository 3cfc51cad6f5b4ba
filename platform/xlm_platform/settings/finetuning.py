"""The schema of a fine-tuning job."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from xlm_models.config import TaskKind
from xlm_platform.settings.base import BaseJob, Sources
from xlm_platform.settings.fields import Code, Codes, Count, Fraction, Number, Positive, Section, Text, Texts, Whole

Metric = Literal["accuracy", "f1", "matthews", "pearson", "spearman", "entity_f1"]


class TaskData(Section):
    data: Sources = Field(default=[])  # Each file's name tells its split.
    train: Sources = Field(default=[])
    dev: Sources = Field(default=[])
    test: Sources = Field(default=[])
    languages: Codes = None
    source: Code | None = None  # Default: English.
    kind: TaskKind | None = None
    metric: Metric | None = None
    protocol: Literal["cross-lingual", "translate-train", "translate-train-all"] = "cross-lingual"
    score_on: Literal["test", "dev"] = "test"
    max_train: Count | None = None  # Examples of each language.
    max_test: Count | None = None  # The same, for dev too.

    @model_validator(mode="after")
    def _has_files(self) -> Self:
        if not (self.data or self.train):
            raise ValueError("task.data should point at the task's folder, or task.train at its training files")
        return self


class TaskModelSettings(Section):
    origin: Text = Field(alias="from")
    baselines: Texts = None
    dropout: Fraction | None = None


class TaskTrain(Section):
    epochs: Annotated[Positive, Field(le=1000)] = 5
    steps: Count | None = None  # In place of epochs.
    batch_size: Annotated[Count, Field(le=1 << 14)] = 32
    seq_len: Annotated[Count, Field(ge=8)] = 256
    lr: Positive | None = None
    weight_decay: Number = 0.01
    clip_norm: Positive = 1.0
    seed: Annotated[Whole, Field(lt=1 << 62)] = 0
    seeds: Annotated[Count, Field(le=100)] = 1
    log_every: Count = 20
    valid_every: Count | None = None  # Default: each epoch.
    checkpoint_every: Count = 1000
    micro_batch: Count | None = None
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    activation_checkpointing: bool = False


class FinetuneJob(BaseJob):
    model: TaskModelSettings
    task: TaskData
    train: TaskTrain = TaskTrain()

    @model_validator(mode="after")
    def _a_row_for_each_worker(self) -> Self:
        self.cluster.check_rows(self.train.batch_size)
        return self
