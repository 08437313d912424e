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


def load(
    folder: str | Path, model: nn.Module | Callable[[], nn.Module], memory_gb: float | None = None
) -> Any:
    """Open what `save(folder)` wrote.

    A Delta predictor needs the trained model that it was fitted to. The others hold their own
    weights and need only the architecture: their `make_model`, or any instance.
    """
    path = Path(folder) / storage.PREDICTOR_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Pass the folder that was given to save().")
    return restore(storage.read(path), model, memory_gb)


def restore(
    stored: storage.Stored, model: nn.Module | Callable[[], nn.Module], memory_gb: float | None
) -> Predictor:
    match stored.header.get("method"):
        case "delta":
            return Delta.restore(
                stored, model if isinstance(model, nn.Module) else model(), memory_gb
            )
        case "ensemble":
            return Ensemble.restore(stored, model)
        case "hybrid":
            return Hybrid.restore(stored, model, memory_gb)
        case "calibrated":
            return Calibrated.restore(stored, restore(stored.part("base"), model, memory_gb))
    raise ValueError("The file holds no predictor. Pass the folder that was given to save().")
