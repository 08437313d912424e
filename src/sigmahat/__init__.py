"""Error bars for neural networks: the Delta method, the bootstrap and deep ensembles."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sigmahat.core.likelihoods import Likelihood
    from sigmahat.core.prediction import Prediction
    from sigmahat.core.variation import Estimate
    from sigmahat.delta.delta import Delta
    from sigmahat.ensemble.ensemble import Ensemble
    from sigmahat.ensemble.hybrid import Hybrid
    from sigmahat.estimators.classifier import Classifier
    from sigmahat.estimators.regressor import Regressor
    from sigmahat.evaluate.calibration import Calibrated, calibrate
    from sigmahat.evaluate.comparison import Comparison, compare
    from sigmahat.evaluate.metrics import quality
    from sigmahat.loading import load
    from sigmahat.serving.exported import open_predictor

__version__ = "0.6.0"
__all__ = [
    "Calibrated",
    "Classifier",
    "Comparison",
    "Delta",
    "Ensemble",
    "Estimate",
    "Hybrid",
    "Likelihood",
    "Prediction",
    "Regressor",
    "calibrate",
    "compare",
    "load",
    "open_predictor",
    "quality",
]

# Imported on first use: the Snakefile and the command line must not wait for torch.
_HOMES = {
    "Calibrated": "evaluate.calibration",
    "Classifier": "estimators.classifier",
    "Comparison": "evaluate.comparison",
    "Delta": "delta.delta",
    "Ensemble": "ensemble.ensemble",
    "Estimate": "core.variation",
    "Hybrid": "ensemble.hybrid",
    "Likelihood": "core.likelihoods",
    "Prediction": "core.prediction",
    "Regressor": "estimators.regressor",
    "calibrate": "evaluate.calibration",
    "compare": "evaluate.comparison",
    "load": "loading",
    "open_predictor": "serving.exported",
    "quality": "evaluate.metrics",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sigmahat' has no attribute {name!r}")
    return getattr(import_module(f"sigmahat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
