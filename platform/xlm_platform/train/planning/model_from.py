"""What a job takes over from vocab.from and model.from."""

from dataclasses import dataclass
from typing import Any

from xlm_models.config import EncoderConfig
from xlm_models.errors import UserError
from xlm_models.tokenizers import Tokenizer
from xlm_platform.models.checkpoint import Checkpoint, Checkpoints
from xlm_platform.models.find import find_model, find_vocabulary
from xlm_platform.settings.load import load_job
from xlm_platform.settings.pretraining import Job
from xlm_platform.settings.recipes import recipe_of


@dataclass(frozen=True)
class Origin:
    job: Job  # With the recipe and the shape of model.from.
    tokenizer: Tokenizer | None = None
    config: EncoderConfig | None = None
    weights: str | None = None  # A run has become one of its checkpoints.
    seed: int | None = None  # If the weights come from a run: one that does not replay its batches.
    final: bool = False  # Whether the tokenizer has been trimmed and extended already.


def origin_of(job: Job, anew: bool = False) -> Origin:
    """A run that has begun has all this in its checkpoints, so what it came from may be gone. `anew` ignores it."""
    if not (name := job.model.origin or job.vocab.origin):
        return Origin(job)
    own = None if anew else Checkpoints.of(job.folder).chosen(lambda _: None, verify=False)
    if not job.model.origin:
        return (
            Origin(job, own.tokenizer(), final=True)
            if own
            else Origin(job, _agreeing(job, find_vocabulary(name), "vocab.from"))
        )
    found = own or find_model(name, weights=False)
    found.config.require_language_head("model.from")
    tokenizer = found.tokenizer()
    job = _with_settings_of(job, found.config)
    if not own:
        _agreeing(job, tokenizer, "model.from")
    if isinstance(found, Checkpoint) and found.record.plan:
        seed = (found.record.plan.seed * 1_000_003 + found.record.step + job.train.seed * 1_000_000_007) % (1 << 63)
        return Origin(job, tokenizer, found.config, found.folder.name, seed, final=bool(own))
    return Origin(job, tokenizer, found.config, name)


def _agreeing(job: Job, tokenizer: Tokenizer, key: str) -> Tokenizer:
    theirs = {"kind": tokenizer.kind} | ({} if job.vocab.trim else {"size": tokenizer.size})
    _refuse_other(
        key, {f"vocab.{k}": (getattr(job.vocab, k), v) for k, v in theirs.items() if k in job.vocab.model_fields_set}
    )
    return tokenizer


def _with_settings_of(job: Job, config: EncoderConfig) -> Job:
    recipe, given = recipe_of(config.layout), job.model.model_fields_set
    shape = {"layers": config.layers, "width": config.width, "heads": config.heads}
    written = zip(shape.items(), job.model.shape, strict=True)
    _refuse_other(
        "model.from",
        {f"model.{key}": (ours, theirs) for (key, theirs), ours in written if given & {key, "size"}}
        | ({"recipe": (job.recipe, recipe)} if "recipe" in job.model_fields_set else {}),
    )
    settings: dict[str, Any] = job.model_dump(exclude_unset=True) | {"recipe": recipe}
    settings["model"] = {"language_embeddings": bool(config.languages)} | settings["model"] | shape
    job = load_job(settings)
    if "seq_len" in job.train.model_fields_set or job.train.seq_len <= config.max_len:
        return job
    return load_job(job, [f"train.seq_len={config.max_len}"])


def _refuse_other(origin: str, values: dict[str, tuple[Any, Any]]) -> None:
    for key, (ours, theirs) in values.items():
        if ours not in (None, theirs):
            raise UserError(f"{key} is {ours}, but {origin} has {theirs}. Leave the setting out.")
