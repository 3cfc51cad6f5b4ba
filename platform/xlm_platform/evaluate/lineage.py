"""The text that a stored model was trained on, as far as its storage still tells."""

from collections.abc import Iterator
from contextlib import suppress

from xlm_models.errors import UserError
from xlm_platform.corpus.manifest import corpus_with_digest
from xlm_platform.evaluate.unseen import TrainingText
from xlm_platform.models.checkpoint import Checkpoint, Checkpoints
from xlm_platform.models.find import find_model
from xlm_platform.models.run_record import RunRecord
from xlm_platform.output.console import note
from xlm_platform.storage.cache import Cache
from xlm_platform.storage.layout import PRETRAINING
from xlm_platform.storage.location import Location

_DEEPEST = 5  # STORAGE/search/trials/trial/checkpoints/step


def training_texts(model: str) -> list[TrainingText]:
    """Find the prepared text of a run, and of the runs that it was branched from. Say so if it cannot be found."""
    found = find_model(model, weights=False)
    texts = list(_texts_of(found)) if isinstance(found, Checkpoint) else []
    if not texts:
        note(f"What {model} was trained on is not stored with it, so none of the text is left out for it.")
    return texts


def _texts_of(checkpoint: Checkpoint | None) -> Iterator[TrainingText]:
    """Yield the text of a checkpoint's run, then that of each run before it, as far as it can be found."""
    visited = set()
    while checkpoint and checkpoint.folder.name not in visited:
        visited.add(checkpoint.folder.name)
        if text := _text_near(checkpoint):
            yield text
        checkpoint = _parent_of(checkpoint)


def _text_near(checkpoint: Checkpoint) -> TrainingText | None:
    """Look for the checkpoint's corpus in each folder above it that could be its storage."""
    folder = checkpoint.folder
    for _ in range(_DEEPEST):
        folder = folder.parent
        cache = Cache.under(folder)
        with suppress(OSError):
            if corpus := corpus_with_digest(cache, checkpoint.record.corpus_digest):
                return TrainingText(cache, corpus)
    return None


def _parent_of(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return a checkpoint of the run in model.from, if there is one and it is still there."""
    with suppress(UserError, OSError):
        run = checkpoint.folder.parent.parent
        record = (run / PRETRAINING).read_record(RunRecord)
        parent_name = record.settings.get("model.from") if record else None
        if parent_name:
            parent = Location.of(parent_name)
            is_checkpoint = parent.parent.base_name == "checkpoints"
            parent_run = parent.parent.parent if is_checkpoint else parent
            return next(iter(Checkpoints.of(parent_run).listed()), None)
    return None
