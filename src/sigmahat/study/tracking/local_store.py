"""The local MLflow store: a SQLite file and its artifacts, in the folder where studies run."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from filelock import FileLock

from sigmahat.study.tracking.passwords import without_passwords

FOLDER = Path("mlflow-store")
DATABASE = FOLDER / "mlflow.db"
ARTIFACTS = FOLDER / "artifacts"
RECEIPTS = ARTIFACTS / "receipts"
_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
}


def sqlite_uri(path: Path = DATABASE) -> str:
    """Relative, so that no character in the folder's name can be taken for part of the URI."""
    return f"sqlite:///{path.as_posix()}"


def other_uri() -> str | None:
    """The tracking server, if the local store is not the one in use."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def place() -> str:
    """Where the runs go. Results are tracked again when it changes."""
    return without_passwords(other_uri() or str(FOLDER.resolve()))


def quiet_environment() -> None:
    """Call before importing MLflow, which otherwise reports usage and retries for minutes."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")


def turn(study: str) -> FileLock:
    """Held by the one process that may write the study's runs: the follower, and then `track`."""
    return FileLock(FOLDER / "locks" / study)


def unfinished(study: str) -> Path:
    """Exists while some of the study's runs may be RUNNING."""
    return RECEIPTS / study / "unfinished"


def mark_unfinished(study: str) -> None:
    """Its receipts go, so that a return to earlier settings is tracked again."""
    (mark := unfinished(study)).parent.mkdir(parents=True, exist_ok=True)
    for receipt in mark.parent.iterdir():
        receipt.unlink()
    mark.touch()


def folder_of(location: str) -> Path | None:
    """Where a run's or a model's files are, if the local store is the one in use."""
    return None if other_uri() else Path(url2pathname(urlparse(location).path))


def link(file: Path, target: Path) -> None:
    """Results are replaced and never changed in place, so the store can share their space."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(file.resolve())
    except OSError:  # another disk, or one without such links
        shutil.copyfile(file, target)


def mend_paths() -> None:
    """MLflow keeps absolute artifact paths, and has no call to change them after a move."""
    marker, here = f"/{ARTIFACTS.as_posix()}/", FOLDER.resolve().parent.as_uri()
    with closing(sqlite3.connect(DATABASE, timeout=60)) as database, database:
        for table, column in _PATH_COLUMNS.items():
            for (old,) in database.execute(f"SELECT {column} FROM {table}").fetchall():
                before, found, after = (old or "").rpartition(marker)
                if found and before != here:
                    update = f"UPDATE {table} SET {column} = ? WHERE {column} = ?"
                    database.execute(update, (here + marker + after, old))
