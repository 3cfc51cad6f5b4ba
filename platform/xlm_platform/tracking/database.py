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
    """Return the URI that the job or the environment names, or else that of the database in the job's storage."""
    named = job.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
    if named:
        return with_escaped_password(named)
    storage = job.root
    if not storage.is_local:
        raise UserError(
            f"MLflow's database cannot live on {storage}. Set tracking.uri to a server or to sqlite:///FILE."
        )
    return default_database(storage)


def default_database(storage: Location) -> str:
    return f"{SQLITE}{url_escaped(storage.path)}/{DATABASE}"


def artifact_location(storage: Location) -> str:
    artifacts = storage / ARTIFACTS
    return url_escaped(artifacts.path) if storage.is_local else artifacts.name


def database_file(uri: str) -> Path | None:
    """Return the file that a URI names, if it is SQLite's."""
    if not uri.startswith(SQLITE):
        return None
    escaped_path, _, _ = uri.removeprefix(SQLITE).partition("?")
    return Path(unquote(escaped_path)).absolute()


@contextmanager
def opening_database(uri: str) -> Iterator[None]:
    """Make a SQLite database that is not there yet. Raise DamagedDatabase if it, or the block, cannot open it."""
    file = database_file(uri)
    if not file:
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
    """Make a new database elsewhere, and let it appear whole or not at all.

    MLflow's migrations take seconds, and a database in which they were cut short never opens again. Of two commands
    that make it at once, the first wins.
    """
    from mlflow import MlflowClient

    file.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as elsewhere,
        tempfile.TemporaryDirectory(suffix=".partial", prefix=".", dir=file.parent) as beside,
    ):
        MlflowClient(f"{SQLITE}{url_escaped(elsewhere)}/{DATABASE}")
        whole = Path(shutil.copy(Path(elsewhere, DATABASE), beside))
        try:
            file.hardlink_to(whole)  # Unlike a rename, this never replaces a file.
        except OSError:
            if not file.exists():  # This filesystem has no links.
                whole.rename(file)


def follow_move(uri: str) -> None:
    """Update the paths in a SQLite database whose storage has been moved or copied.

    MLflow stores absolute paths, and has no call that changes them. It would go on reading and writing artifacts in
    the old place.
    """
    file = database_file(uri)
    if not file or not file.is_file():
        return
    # MLflow says what is wrong with a database, and a read-only one can still be looked at.
    with suppress(sqlite3.Error), closing(sqlite3.connect(file, timeout=30)) as database, database:
        for old_storage in _old_storages(database, file.parent):
            _forget_artifact_places()
            _replace_prefixes(database, _moved_folders(old_storage, file.parent))


def _old_storages(database: sqlite3.Connection, storage: Path) -> set[str]:
    """Find where the runs were made whose artifacts now lie in `storage`, beside the database.

    Other storages may use this database too. Their artifacts are not here, so their paths stay.
    """
    old_storages = set()
    for [artifact_uri] in database.execute("SELECT artifact_uri FROM runs"):
        recorded_storage, _, run_folder = artifact_uri.rpartition(f"/{ARTIFACTS}/")
        is_elsewhere = recorded_storage and unquote(recorded_storage) != str(storage)
        if is_elsewhere and (storage / ARTIFACTS / run_folder).exists():
            old_storages.add(recorded_storage)
    return old_storages


def _moved_folders(old_storage: str, storage: Path) -> dict[str, str]:
    """Map the old path of each folder in the storage to its new one. Only the artifacts' is escaped as in a URL."""
    moved = {}
    for folder in storage.iterdir():
        if folder.is_dir() and folder.name != ARTIFACTS:
            moved[f"{unquote(old_storage)}/{folder.name}"] = str(folder)
    moved[f"{old_storage}/{ARTIFACTS}"] = url_escaped(str(storage / ARTIFACTS))
    return moved


def _replace_prefixes(database: sqlite3.Connection, moved: dict[str, str]) -> None:
    """Rewrite each stored path that is one of the old folders, or lies below one."""
    parameters = [{"old": old, "new": new} for old, new in moved.items()]
    for table, column in _COLUMNS_WITH_PATHS:
        database.executemany(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE instr({column} || '/', :old || '/') = 1",
            parameters,
        )


def _forget_artifact_places() -> None:
    """Clear MLflow's memory of where each run's artifacts lie, if this process has used MLflow."""
    if loaded := sys.modules.get("mlflow.tracking._tracking_service.utils"):
        loaded._artifact_repos_cache.clear()
