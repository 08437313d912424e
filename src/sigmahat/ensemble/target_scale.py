"""Refuse targets on a scale that training can't reach: error bars would not show the failure."""

from collections.abc import Callable

from torch import Tensor

from sigmahat.core.examples import Examples
from sigmahat.core.inputs import Inputs
from sigmahat.core.likelihoods import Likelihood, Normal
from sigmahat.core.prediction import Prediction

_OUT_OF_REACH = 3000.0  # times the untrained outputs, or one
_USUAL_SIZE, _USUAL_SPREAD = 10.0, 0.02
_SAMPLE = 1000


def require_within_reach(outputs: Tensor, examples: Examples, likelihood: Likelihood) -> None:
    """Before training, from an untrained network's `outputs`."""
    if not isinstance(likelihood, Normal):
        return
    targets = examples.complete.targets
    reach = _OUT_OF_REACH * _size(likelihood.mean(outputs)).clamp_min(1)
    _refuse(
        targets, _size(targets) > reach, "an untrained network is too far from them to get there"
    )


def require_reached(
    predict: Callable[[Inputs], Prediction], examples: Examples, likelihood: Likelihood
) -> None:
    """After training. On a usual scale, a poor fit is the model's and the user's own affair."""
    if not isinstance(likelihood, Normal) or len(sample := examples.spread(_SAMPLE).complete) < 2:
        return
    targets = sample.targets.cpu().double()
    spread = targets.std(0)
    unusual = (_size(targets) > _USUAL_SIZE) | ((spread > 0) & (spread < _USUAL_SPREAD))
    if not unusual.any():
        return
    p = predict(sample.inputs)
    errors = targets - p.mean
    missed = (spread > 0) & (_size(errors) > 1.1 * spread)
    _refuse(targets, unusual & missed, "training ended further from them than their mean is")
    if likelihood.name == "heteroscedastic":
        overconfident = _size(errors / p.total_std) > 1.3
        _refuse(targets, unusual & overconfident, "the variances did not grow to fit them")


def _size(values: Tensor) -> Tensor:
    return values.double().square().mean(0).sqrt().cpu()


def _refuse(targets: Tensor, wrong: Tensor, reason: str) -> None:
    if wrong.any():
        column = targets[:, int(wrong.int().argmax())].double()
        raise ValueError(
            f"The targets are about {column.mean():.3g} ± {column.std():.3g}, and {reason}. Train "
            "on (y - y.mean(0)) / y.std(0), and convert a prediction back with "
            "p.rescaled(y.std(0), y.mean(0))."
        )
