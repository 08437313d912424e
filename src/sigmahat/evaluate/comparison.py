"""How well one method's error bars predict another's."""

import math
from typing import Any, NamedTuple

import numpy as np

from sigmahat.core.spread import RunningSpread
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
    x_mean, y_mean = x.sum() / x.size, y.sum() / y.size
    dx, dy = (x - x_mean).ravel(), (y - y_mean).ravel()
    xx, xy, yy = dx @ dx, dx @ dy, dy @ dy
    with np.errstate(invalid="ignore"):
        slope, r2 = xy / xx, xy**2 / (xx * yy)
    return Comparison(float(r2), float(slope), float(y_mean - slope * x_mean))


def relative_size(estimate: Array, reference: Array) -> float:
    """The ratio of their root mean squares. A slope near 1 can hide an offset, and this can't."""
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(estimate).mean() / np.square(reference).mean()))


class Ceiling:
    """The R² that a perfect estimate would reach against a bootstrap's noisy σ.

    Disjoint halves of the replicates correlate by r, and the whole, with k times their degrees of
    freedom, is as reliable as kr / (1 + (k − 1)r) (Spearman and Brown). Replicates arrive one at
    a time, and are halved in four ways.
    """

    def __init__(self) -> None:
        self._halves = [(RunningSpread(), RunningSpread()) for _ in range(4)]
        self._count = 0

    def add(self, means: Array) -> None:
        pair, side = divmod(self._count, 2)
        for way, halves in enumerate(self._halves):
            halves[side ^ (pair & way).bit_count() % 2].add(means)
        self._count += 1

    @property
    def r2(self) -> float:
        """NaN below four replicates."""
        if self._count < 4:
            return math.nan
        fits = (compare(a.std(ddof=1), b.std(ddof=1)) for a, b in self._halves)
        r = np.mean([fit.r2**0.5 * (fit.slope > 0) for fit in fits])
        k = (self._count - 1) / (self._count / 2 - 1)
        return float(k * r / (1 + (k - 1) * r))


def _deviations(result: Any) -> Array:
    return np.asarray(getattr(result, "epistemic_std", result)).astype(np.float64)
