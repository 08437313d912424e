"""Write an exported predictor so that its folder is also an MLflow model."""

import warnings
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sigmahat.pipeline import store
from sigmahat.serving.exported import IMAGE_COLUMN, Exported
from sigmahat.serving.folder import replacing
from sigmahat.serving.inputs import Batch, takes_images

store.quiet_environment()

from mlflow import pyfunc  # noqa: E402
from mlflow.models import ModelSignature  # noqa: E402
from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec  # noqa: E402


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
