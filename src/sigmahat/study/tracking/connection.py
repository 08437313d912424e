"""A client of the local store or of a server, which fails soon if the server is down."""

import os
from urllib.parse import quote, unquote

from sigmahat.core import storage
from sigmahat.study.tracking import local_store
from sigmahat.study.tracking.passwords import CREDENTIALS

local_store.quiet_environment()

import mlflow.store.tracking.sqlalchemy_store  # noqa: E402, F401 (once, before jobs are forked)
import sqlalchemy  # noqa: E402
from mlflow import MlflowClient  # noqa: E402


def connect() -> MlflowClient:
    uri = local_store.other_uri() or _local_uri()
    if found := CREDENTIALS.search(uri):
        user, password = map(unquote, found.groups())
        login = f"{quote(user, safe='')}:{quote(password, safe='')}@"
        if uri.startswith("http"):  # MLflow repeats its URI in errors
            os.environ.update(MLFLOW_TRACKING_USERNAME=user, MLFLOW_TRACKING_PASSWORD=password)
            login = ""
        uri = uri.replace(found[0], f"://{login}")
    if uri.startswith(("postgresql", "mysql", "mssql")):  # MLflow would try for 100 seconds
        sqlalchemy.create_engine(uri).connect().close()
    return MlflowClient(uri)


def _local_uri() -> str:
    if not local_store.DATABASE.exists():
        for receipt in local_store.RECEIPTS.glob("*/*"):  # a new database would bring them to life
            receipt.unlink(missing_ok=True)
        with storage.atomic(local_store.DATABASE) as scratch:  # half a schema could not be opened
            MlflowClient(local_store.sqlite_uri(scratch))
    local_store.mend_paths()
    return local_store.sqlite_uri()
