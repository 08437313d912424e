"""Error bars for neural networks: the Delta method, the bootstrap and deep ensembles."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sigmahat.core.prediction import Prediction
    from sigmahat.delta.delta import Delta
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.evaluate.comparison import Comparison, compare
    from sigmahat.loading import load

__all__ = ["Comparison", "Delta", "Ensemble", "Prediction", "compare", "load"]

# Imported on first use: the Snakefile and the command line must not wait for torch.
_HOMES = {
    "Comparison": "evaluate.comparison",
    "Delta": "delta.delta",
    "Ensemble": "ensemble.ensemble",
    "Prediction": "core.prediction",
    "compare": "evaluate.comparison",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sigmahat' has no attribute {name!r}")
    return getattr(import_module(f"sigmahat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
