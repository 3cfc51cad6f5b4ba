"""Where a job's MLflow records are. By default they lie in its storage, and then they move with it."""

import os
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

from xlm_models.errors import UserError
from xlm_platform.layout import ARTIFACTS, DATABASE
from xlm_platform.settings.common import BaseJob
from xlm_platform.uris import SQLITE, absolute

_COLUMNS_WITH_PATHS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("logged_model_tags", "tag_value"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def tracking_uri(job: BaseJob) -> str:
    if uri := job.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    if not (storage := job.root).is_local:
        raise UserError(
            f"MLflow's database cannot live on {storage}. Set tracking.uri to a server or to sqlite:///FILE."
        )
    return own_database(job)


def own_database(job: BaseJob) -> str:
    return f"{SQLITE}{job.root.path}/{DATABASE}"


def follow_move(uri: str) -> None:
    """MLflow stores absolute paths, and has no call that changes them. After a storage has been moved or copied, it
    would go on reading and writing artifacts in the old place."""
    file = Path(absolute(uri.removeprefix(SQLITE), Path.cwd())) if uri.startswith(SQLITE) else None
    if not (file and file.is_file()):
        return
    # MLflow says what is wrong with a database, and a read-only one can still be looked at.
    with suppress(sqlite3.Error), closing(sqlite3.connect(file, timeout=30)) as database, database:
        for old in _old_places(database, file.parent):
            _forget_artifact_places()
            moved = [{"old": f"{old}/{own.name}", "new": str(own)} for own in file.parent.iterdir() if own.is_dir()]
            for table, column in _COLUMNS_WITH_PATHS:
                database.executemany(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    moved,
                )


def _old_places(database: sqlite3.Connection, here: Path) -> set[str]:
    """Of runs whose artifacts are now beside the database. Other storages may use it too, and keep theirs."""
    parts = (uri.rpartition(f"/{ARTIFACTS}/") for [uri] in database.execute("SELECT artifact_uri FROM runs"))
    return {old for old, _, inner in parts if old and old != str(here) and (here / ARTIFACTS / inner).exists()}


def _forget_artifact_places() -> None:
    """A process that has used MLflow remembers them by the run's id."""
    if loaded := sys.modules.get("mlflow.tracking._tracking_service.utils"):
        loaded._artifact_repos_cache.clear()
