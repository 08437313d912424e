"""The local MLflow store: a SQLite file and its artifacts, in the folder where studies run."""

import hashlib
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from sigmahat.study.tracking.passwords import without_passwords

FOLDER = Path("mlflow-store")
DATABASE = FOLDER / "mlflow.db"
ARTIFACTS = FOLDER / "artifacts"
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


def artifact_root(experiment: str) -> str:
    return (ARTIFACTS / hashlib.sha256(experiment.encode()).hexdigest()[:12]).resolve().as_uri()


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
