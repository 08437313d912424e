"""Open a saved predictor of any method."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from sigmahat.core import storage
from sigmahat.core.prediction import Predictor
from sigmahat.delta.delta import Delta
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.hybrid import Hybrid
from sigmahat.evaluate.calibration import Calibrated
from sigmahat.tabular.ensemble import TableEnsemble

Model = nn.Module | Callable[[], nn.Module]


def load(folder: str | Path, model: Model | None = None, memory_gb: float | None = None) -> Any:
    """Open what `save(folder)` wrote.

    A Delta predictor needs the trained model that it was fitted to. The others hold their own
    weights and need only the architecture: their `make_model`, or any instance. The table ensemble
    needs no model.
    """
    path = Path(folder) / storage.PREDICTOR_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Pass the folder that was given to save().")
    return restore(storage.read(path), model, memory_gb)


def restore(stored: storage.Stored, model: Model | None, memory_gb: float | None) -> Predictor:
    if (method := stored.header.get("method")) == "calibrated":
        return Calibrated.restore(stored, restore(stored.part("base"), model, memory_gb))
    if method == "table_ensemble":
        return TableEnsemble.restore(stored)
    if model is None:
        raise ValueError("This predictor needs its model. Pass it as in load(folder, model).")
    match method:
        case "delta":
            return Delta.restore(
                stored, model if isinstance(model, nn.Module) else model(), memory_gb
            )
        case "ensemble":
            return Ensemble.restore(stored, model)
        case "hybrid":
            return Hybrid.restore(stored, model, memory_gb)
    raise ValueError("The file holds no predictor. Pass the folder that was given to save().")
