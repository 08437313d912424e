"""Quantities with intervals, from a table."""

from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from sigmahat.core.storage import Array
from sigmahat.data.bounds import Bounds
from sigmahat.data.encoder import Encoder
from sigmahat.estimators.base import LEVEL, TableEstimator


class Regressor(RegressorMixin, TableEstimator):  # type: ignore[misc]
    """Predicts one or more quantities from a DataFrame as it is, or from an array.

    `categorical`, `numeric` and `drop` name the columns that should not be read as their contents
    suggest. `missing` are more values that mean missing, and `dates` is `day-first` or
    `month-first`. `bounds` are the least and the most that y can be, where None is no limit; by
    default a y that was never negative stays so. `steps` is the most that training may take.
    """

    _likelihood = "heteroscedastic"

    def __init__(
        self,
        *,
        categorical: Any = None,
        numeric: Any = None,
        drop: Any = None,
        missing: Any = None,
        dates: str | None = None,
        bounds: Bounds | None = None,
        steps: int | None = None,
        random_state: Any = 0,
    ) -> None:
        # scikit-learn reads an estimator's settings from this signature, so all are listed.
        columns = {"categorical": categorical, "numeric": numeric, "drop": drop}
        super().__init__(
            **columns, missing=missing, dates=dates, steps=steps, random_state=random_state
        )
        self.bounds = bounds

    def _checked(self, y: Any) -> Array:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y", estimator=self)
        self._is_flat = y.ndim == 1
        return y

    def _encoded(self, encoder: Encoder, y: Array) -> tuple[Encoder, Array]:
        y = y.reshape(len(y), -1)
        encoder = encoder.bounding_targets(y, self.bounds).scaling_targets(y)
        return encoder, encoder.scaled_targets(y).astype(np.float32)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The expected y, and if asked the standard deviation of a new one around it."""
        parts = self._predictions(X)
        mean = self._in_own_units([p.mean for p in parts])
        if not return_std:
            return mean
        std = torch.cat([p.total_std for p in parts]).numpy() * self.predictor_.encoder.target_scale
        return mean, std.reshape(mean.shape)

    def predict_interval(self, X: Any, level: float = LEVEL) -> Array:
        """The lower and upper ends [n, 2], or [n, targets, 2], that hold y at this level."""
        ends = zip(*((p.lower, p.upper) for p in self._predictions(X, level)), strict=True)
        return np.stack([self._in_own_units(list(parts)) for parts in ends], -1)

    def _in_own_units(self, parts: list[torch.Tensor]) -> Array:
        encoder = self.predictor_.encoder
        values = encoder.within_bounds(encoder.in_own_units(torch.cat(parts).numpy()))
        return values[:, 0] if self._is_flat else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
