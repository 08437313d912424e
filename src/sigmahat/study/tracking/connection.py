"""A client of the local store or of a server, which fails soon if the server is down."""

import os
from unittest.mock import patch
from urllib.parse import quote, unquote

from filelock import FileLock

from sigmahat.core import storage
from sigmahat.study.keys import digest
from sigmahat.study.tracking import local_store
from sigmahat.study.tracking.passwords import CREDENTIALS

local_store.quiet_environment()

import mlflow.store.tracking.sqlalchemy_store  # noqa: E402, F401 (once, before jobs are forked)
import sqlalchemy  # noqa: E402
from mlflow import MlflowClient  # noqa: E402

_IMPATIENT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "10", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # not the one for LLMs


def open_experiment(name: str) -> tuple[MlflowClient, str]:
    """A client, and the experiment's ID."""
    with FileLock(local_store.FOLDER / "lock"):  # two studies would race to make the schema
        uri = local_store.other_uri()
        client = MlflowClient(_usable(uri)) if uri else local_client()
        with patch.dict(os.environ, _IMPATIENT):  # later on, an upload may need minutes
            experiment = client.get_experiment_by_name(name)
        if experiment is None:
            location = None if uri else (local_store.ARTIFACTS / digest(name)).resolve().as_uri()
            return client, client.create_experiment(name, location, _TRAINING_VIEW)
        if experiment.lifecycle_stage != "active":  # a deleted experiment blocks its name
            client.restore_experiment(experiment.experiment_id)
        return client, experiment.experiment_id


def _usable(uri: str) -> str:
    """A password that was taken for part of the host or the path would be repeated in errors."""
    if found := CREDENTIALS.search(uri):
        user, password = map(unquote, found.groups())
        login = f"{quote(user, safe='')}:{quote(password, safe='')}@"
        if uri.startswith("http"):
            os.environ.update(MLFLOW_TRACKING_USERNAME=user, MLFLOW_TRACKING_PASSWORD=password)
            login = ""
        uri = uri.replace(found[0], f"://{login}")
    if uri.startswith(("postgresql", "mysql", "mssql")):  # MLflow would try for 100 seconds
        sqlalchemy.create_engine(uri).connect().close()
    return uri


def local_client() -> MlflowClient:
    if not local_store.DATABASE.exists():
        for receipt in local_store.RECEIPTS.glob("*/*"):  # a new database would bring them to life
            receipt.unlink(missing_ok=True)
        with storage.atomic(local_store.DATABASE) as scratch:  # half a schema could not be opened
            MlflowClient(local_store.sqlite_uri(scratch))
    local_store.mend_paths()
    return MlflowClient(local_store.sqlite_uri())
