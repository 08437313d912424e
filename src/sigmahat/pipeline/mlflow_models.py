"""Exported predictors as MLflow models: each folder is one, and is logged as it stands."""

import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sigmahat.data.checksums import md5
from sigmahat.data.encoder import Encoder
from sigmahat.pipeline import store
from sigmahat.serving.folder import MANIFEST

store.quiet_environment()

from mlflow import MlflowClient, pyfunc  # noqa: E402
from mlflow.models import ModelSignature  # noqa: E402
from mlflow.types import ColSpec, Schema, TensorSpec  # noqa: E402

_CONTENTS = "sigmahat.contents"


def start_model(
    folder: Path, encoder: Encoder, image_column: str | None, sample: pd.DataFrame
) -> None:
    """Write MLflow's files into an empty folder. `sample` has the columns of a prediction."""
    outputs = [ColSpec("double" if sample[n].dtype == float else "string", n) for n in sample]
    with warnings.catch_warnings(action="ignore"):  # it asks for an example, from the user's data
        pyfunc.save_model(
            folder,
            loader_module="sigmahat.serving.pyfunc",
            signature=ModelSignature(_inputs(encoder, image_column), Schema(outputs)),
            pip_requirements=[f"sigmahat=={version('sigmahat')}"],
        )


def log_models(client: MlflowClient, experiment: str, run: str, predictors: Path) -> None:
    """Log each of a study's predictors once."""
    known: list[Any] = client.search_logged_models([experiment], f"source_run_id = '{run}'")
    for manifest in sorted(predictors.glob(f"[!.]*/{MANIFEST}")):
        name, contents = manifest.parent.name, md5(manifest)
        earlier = [model for model in known if model.name == name and _CONTENTS in model.tags]
        if any(m.tags[_CONTENTS] == contents and _is_whole(client, m) for m in earlier):
            continue
        model = client.create_logged_model(experiment, name, run, {_CONTENTS: contents})
        client.log_model_artifacts(model.model_id, str(manifest.parent))
        client.finalize_logged_model(model.model_id, "READY")


def _is_whole(client: MlflowClient, model: Any) -> bool:
    ready = str(model.status) == "READY"
    return ready and MANIFEST in [
        f.path for f in client.list_logged_model_artifacts(model.model_id)
    ]


def _inputs(encoder: Encoder, image_column: str | None) -> Schema:
    if image_column:
        return Schema([ColSpec("binary", image_column)])
    if not encoder.reading and all(name.isdigit() for name in encoder.feature_names):
        kind = np.int64 if encoder.divisor is None else np.float32
        return Schema([TensorSpec(np.dtype(kind), (-1, *encoder.input_shape))])
    return Schema(
        [
            ColSpec("double" if c.kind == "number" else "string", c.name, required=c.is_input)
            for c in encoder.columns
            if c.is_input or c.kind == "identifier"
        ]
    )
