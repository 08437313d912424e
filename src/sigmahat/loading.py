"""Open a saved predictor of any method."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from sigmahat.core import storage
from sigmahat.delta.delta import Delta
from sigmahat.ensemble.ensemble import Ensemble


def load(
    folder: str | Path, model: nn.Module | Callable[[], nn.Module], memory_gb: float | None = None
) -> Delta | Ensemble:
    """Open what `save(folder)` wrote.

    A Delta predictor needs the trained model that it was fitted to. An ensemble holds its own
    weights and needs only the architecture: its `make_model`, or any instance.
    """
    path = Path(folder) / storage.PREDICTOR_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Pass the folder that was given to save().")
    stored = storage.read(path)
    if stored.header["method"] == "ensemble":
        return Ensemble.restore(stored, model)
    return Delta.restore(stored, model if isinstance(model, nn.Module) else model(), memory_gb)
