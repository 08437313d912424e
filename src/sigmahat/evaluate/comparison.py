"""How well one method's error bars predict another's."""

from typing import Any, NamedTuple

import numpy as np

from sigmahat.core.storage import Array


class Comparison(NamedTuple):
    r2: float
    slope: float
    intercept: float


def compare(first: Any, second: Any) -> Comparison:
    """Regress the first σ on the second, over all inputs and outputs.

    Each is a `Prediction`, of which the epistemic σ is taken, or an array. A slope below 1 means
    that the second's error bars are the wider. If either σ never varies, R² is NaN.
    """
    y, x = _deviations(first), _deviations(second)
    if y.shape != x.shape:
        raise ValueError(
            f"The error bars have shapes {y.shape} and {x.shape}. Predict for the same inputs and "
            "outputs with both methods."
        )
    dx, dy = (x - x.mean()).ravel(), (y - y.mean()).ravel()
    xx, xy, yy = dx @ dx, dx @ dy, dy @ dy
    with np.errstate(invalid="ignore"):
        slope, r2 = xy / xx, xy**2 / (xx * yy)
    return Comparison(float(r2), float(slope), float(y.mean() - slope * x.mean()))


def _deviations(result: Any) -> Array:
    return np.asarray(getattr(result, "epistemic_std", result)).astype(np.float64)
