"""Exported predictors as MLflow models: each folder is one, and is logged as it stands."""

import warnings
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sigmahat.data.checksums import md5
from sigmahat.pipeline import store
from sigmahat.serving.exported import IMAGE_COLUMN, Exported
from sigmahat.serving.folder import MANIFEST, replacing
from sigmahat.serving.inputs import Batch, takes_images

store.quiet_environment()

from mlflow import MlflowClient, pyfunc  # noqa: E402
from mlflow.models import ModelSignature  # noqa: E402
from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec  # noqa: E402

_CONTENTS = "sigmahat.contents"


def export(exported: Exported, folder: Path, code: Iterable[Path] = ()) -> None:
    """Write a folder that both `sigmahat predict` and `mlflow models serve` take."""
    with replacing(folder) as scratch:
        with warnings.catch_warnings(action="ignore"):  # it asks for a row of the user's data
            pyfunc.save_model(
                scratch,
                loader_module="sigmahat.serving.pyfunc",
                signature=_signature(exported),
                pip_requirements=[f"sigmahat=={version('sigmahat')}"],
            )
        exported.save(scratch, code)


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


def _signature(exported: Exported) -> ModelSignature:
    encoder = exported.encoder
    blank = encoder.divided(np.zeros((1, *encoder.input_shape)))
    tabular = bool(encoder.reading) or not all(name.isdigit() for name in encoder.feature_names)
    sample = exported.table(Batch(blank, pd.DataFrame(), np.array([""]) if tabular else None))
    outputs = [
        ColSpec("double" if sample[name].dtype == float else "string", name) for name in sample
    ]
    inputs: list[Any] = [TensorSpec(blank.dtype, (-1, *encoder.input_shape))]
    if takes_images(encoder):
        inputs = [ColSpec("binary", IMAGE_COLUMN)]
    elif tabular:  # untyped, as MLflow would refuse whole numbers for a column of doubles
        inputs = [
            ColSpec(AnyType(), column.name, required=column.is_input)
            for column in encoder.columns
            if column.is_input or column.kind == "identifier"
        ]
    return ModelSignature(Schema(inputs), Schema(list[Any](outputs)))
