"""The schema of a fine-tuning job."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from xlm_models.config import TaskKind
from xlm_platform.settings.base import BaseJob, Sources, StepSettings
from xlm_platform.settings.fields import Code, Codes, Count, Fraction, Positive, Section, Text, Texts, Whole, listed
from xlm_platform.settings.roles import REQUIRED, Role, setting

Metric = Literal["accuracy", "f1", "matthews", "pearson", "spearman", "entity_f1"]


# Files and the way to read them are free, since a fine-tuning that has begun compares the examples that they give.
# So is the model, by its weights.
_FILES = Role.FREE | Role.PATH
_MODELS = Role.FREE | Role.PATH | Role.MODEL


class Columns(Section):
    """A table's columns, by name or by number from 1. Those that are left out are recognised."""

    text: Annotated[Annotated[list[Text], Field(min_length=1, max_length=2)] | None, BeforeValidator(listed)] = None
    label: Text | None = None
    language: Text | None = None


class TaskData(Section):
    data: Sources = setting([], _FILES, "The task's files, whose names tell their splits.", see="tasks.md")
    train: Sources = setting([], _FILES, "The training files. Each may be `{path: …, language: …}`.")
    dev: Sources = setting([], _FILES, "The same for the files that choose the epoch.")
    test: Sources = setting([], _FILES, "The same for the files that are scored.")
    columns: Columns | None = setting(
        None,
        Role.FREE,
        "As in `{text: tweet, label: mood, language: lang}`. `text` is a list for pairs.",
        "recognised",
        see="tasks.md#columns",
    )
    rename_labels: dict[Text, Text] = setting(
        {}, Role.FREE, "Other names for labels or tags, as in `{pos: positive}`.", see="tasks.md#labels"
    )
    drop_labels: Texts = setting(
        None, Role.FREE, "Labels whose rows are left out, or entity types that become `O`.", see="tasks.md#labels"
    )
    overlap: Literal["keep", "drop"] | None = setting(
        None,
        Role.FREE,
        "`keep` or `drop` the training and dev examples that a later split repeats.",
        "keep, but ask if they are much of a test set",
        see="tasks.md#overlap",
    )
    languages: Codes = setting(None, Role.FIXED, "The languages to score.", "all")
    source: Code | None = setting(None, Role.FIXED, "The language to train on.", "English")
    kind: TaskKind | None = setting(None, Role.FIXED, "`classification`, `regression` or `tagging`.", "from the files")
    metric: Metric | None = setting(None, Role.FIXED, "The metric that chooses the epoch.", "from the files")
    protocol: Literal["cross-lingual", "translate-train", "translate-train-all"] = setting(
        "cross-lingual", Role.FIXED, "`cross-lingual`, `translate-train` or `translate-train-all`."
    )
    score_on: Literal["test", "dev"] = setting(
        "test", Role.FIXED, "`test`, or `dev` while you are still choosing settings. Tables and MLflow name the split."
    )
    max_train: Count | None = setting(None, Role.FIXED, "The most training examples of each language.", "all")
    max_test: Count | None = setting(None, Role.FIXED, "The same for dev and for test.", "all")

    @model_validator(mode="after")
    def _has_files(self) -> Self:
        if not (self.data or self.train):
            raise ValueError("task.data should point at the task's folder, or task.train at its training files")
        return self


class TaskModelSettings(Section):
    origin: Text = setting(
        REQUIRED,
        _MODELS,
        "A run, a checkpoint, an exported folder or a hub name, of any encoder.",
        see="models.md#import",
        alias="from",
    )
    baselines: Texts = setting(
        None, _MODELS, "Other encoders to fine-tune in the same way. Only their scores are kept."
    )
    dropout: Fraction | None = setting(None, Role.FIXED, "The rate of dropout.", "the model's")


class TaskTrain(StepSettings):
    epochs: Annotated[Positive, Field(le=1000)] = setting(5, Role.FIXED, "Passes over the training examples.")
    steps: Count | None = setting(None, Role.FIXED, "Updates, in place of `epochs`.")
    batch_size: Annotated[Count, Field(le=1 << 14)] = setting(32, Role.FIXED, "Rows for each update, over all workers.")
    seq_len: Annotated[Count, Field(ge=8)] = setting(
        256, Role.FIXED, "The most tokens in a row, if the model takes them."
    )
    lr: Positive | None = setting(
        None,
        Role.FIXED,
        "The peak learning rate. Its default is checked for XLM-R base only.",
        "2e-5 × (768 / width)^1.5, at most 5e-4",
    )
    seed: Annotated[Whole, Field(lt=1 << 62)] = setting(0, Role.FREE, "The first seed.")
    seeds: Annotated[Count, Field(le=100)] = setting(1, Role.FREE, "How many seeds to train.")
    valid_every: Count | None = setting(None, Role.FIXED, "Steps between scores on dev.", "each epoch")


class FinetuneJob(BaseJob):
    model: TaskModelSettings
    task: TaskData
    train: TaskTrain = TaskTrain()

    @model_validator(mode="after")
    def _a_row_for_each_worker(self) -> Self:
        self.cluster.check_rows(self.train.batch_size)
        return self
