"""Where a job's MLflow records are. By default they lie in its storage, and then they move with it."""

import os
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from xlm_models.errors import UserError
from xlm_platform.network.uris import SQLITE, url_escaped, with_escaped_password
from xlm_platform.settings.base import BaseJob
from xlm_platform.storage.layout import ARTIFACTS, DATABASE
from xlm_platform.storage.location import Damaged, Location

_COLUMNS_WITH_PATHS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("logged_model_tags", "tag_value"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


class DamagedDatabase(Damaged):
    """MLflow's SQLite file cannot be opened."""


def tracking_uri(job: BaseJob) -> str:
    if uri := job.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI"):
        return with_escaped_password(uri)
    if not (storage := job.root).is_local:
        raise UserError(
            f"MLflow's database cannot live on {storage}. Set tracking.uri to a server or to sqlite:///FILE."
        )
    return own_database(job)


def own_database(job: BaseJob) -> str:
    return f"{SQLITE}{url_escaped(job.root.path)}/{DATABASE}"


def artifact_location(storage: Location) -> str:
    artifacts = storage / ARTIFACTS
    return url_escaped(artifacts.path) if storage.is_local else artifacts.name


def database_file(uri: str) -> Path | None:
    """Return the file that a URI names, if it is SQLite's."""
    if not uri.startswith(SQLITE):
        return None
    return Path(unquote(uri.removeprefix(SQLITE).partition("?")[0])).absolute()


@contextmanager
def opening_database(uri: str) -> Iterator[None]:
    """Make a SQLite database that is not there yet. Raise DamagedDatabase if it, or the block, cannot open it."""
    if not (file := database_file(uri)):
        yield
        return
    from mlflow import MlflowException
    from sqlalchemy.exc import DatabaseError

    try:
        if not file.exists():
            _make_database(file)
        with closing(sqlite3.connect(file, timeout=30)) as database:  # MLflow would try a cut file for minutes.
            database.execute("PRAGMA schema_version")
        yield
    except (sqlite3.Error, DatabaseError, MlflowException, OSError) as error:
        cause = str(error).strip().splitlines()[0]
        raise DamagedDatabase(
            f"MLflow cannot open {file}: {cause}. If it is damaged, restore it from a copy, or move it away so that "
            "the next command starts a new one. Runs and checkpoints do not depend on it."
        ) from None


def _make_database(file: Path) -> None:
    """MLflow's migrations take seconds, and a database in which they were cut short never opens again.

    So it is made elsewhere, and appears whole or not at all. Of two commands that make it at once, the first wins.
    """
    from mlflow import MlflowClient

    file.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as elsewhere,
        tempfile.TemporaryDirectory(".partial", ".", file.parent) as beside,
    ):
        MlflowClient(f"{SQLITE}{url_escaped(elsewhere)}/{DATABASE}")
        whole = Path(shutil.copy(Path(elsewhere, DATABASE), beside))
        try:
            file.hardlink_to(whole)  # Unlike a rename, this never replaces a file.
        except OSError:
            if not file.exists():  # This filesystem has no links.
                whole.rename(file)


def follow_move(uri: str) -> None:
    """MLflow stores absolute paths, and has no call that changes them. After a storage has been moved or copied, it
    would go on reading and writing artifacts in the old place."""
    file = database_file(uri)
    if not (file and file.is_file()):
        return
    # MLflow says what is wrong with a database, and a read-only one can still be looked at.
    with suppress(sqlite3.Error), closing(sqlite3.connect(file, timeout=30)) as database, database:
        for old in _old_places(database, file.parent):
            _forget_artifact_places()
            folders = [folder for folder in file.parent.iterdir() if folder.is_dir() and folder.name != ARTIFACTS]
            moved = [{"old": f"{unquote(old)}/{folder.name}", "new": str(folder)} for folder in folders]
            moved.append({"old": f"{old}/{ARTIFACTS}", "new": url_escaped(str(file.parent / ARTIFACTS))})
            for table, column in _COLUMNS_WITH_PATHS:
                database.executemany(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    moved,
                )


def _old_places(database: sqlite3.Connection, here: Path) -> set[str]:
    """Of runs whose artifacts are now beside the database. Other storages may use it too, and keep theirs."""
    parts = (uri.rpartition(f"/{ARTIFACTS}/") for [uri] in database.execute("SELECT artifact_uri FROM runs"))
    return {old for old, _, inner in parts if old and unquote(old) != str(here) and (here / ARTIFACTS / inner).exists()}


def _forget_artifact_places() -> None:
    """A process that has used MLflow remembers them by the run's id."""
    if loaded := sys.modules.get("mlflow.tracking._tracking_service.utils"):
        loaded._artifact_repos_cache.clear()
