"""Probabilities and sets of classes, from a table."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from sigmahat.core.storage import Array
from sigmahat.data.encoder import Encoder
from sigmahat.data.limits import MOST_CLASSES
from sigmahat.estimators.base import LEVEL, TableEstimator


class Classifier(ClassifierMixin, TableEstimator):  # type: ignore[misc]
    """Predicts a class from a DataFrame as it is, or from an array.

    `categorical`, `numeric` and `drop` name the columns that should not be read as their contents
    suggest. `missing` are more values that mean missing, and `dates` is `day-first` or
    `month-first`. `steps` is the most that training may take.
    """

    _likelihood = "categorical"

    def _checked(self, y: Any) -> Array:
        y = column_or_1d(y, warn=True)
        if (gaps := pd.isna(y)).any():
            raise ValueError(f"Input y contains NaN, first in row {gaps.argmax()}. Drop such rows.")
        check_classification_targets(check_array(y, ensure_2d=False, dtype=None, input_name="y"))
        return y

    def _encoded(self, encoder: Encoder, y: Array) -> tuple[Encoder, Array]:
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has one class, so there is nothing to learn.")
        if len(self.classes_) > MOST_CLASSES:
            raise ValueError(
                f"y has {len(self.classes_):,} classes, and the limit is {MOST_CLASSES:,}. For a "
                "quantity, use Regressor."
            )
        return replace(encoder, class_names=list(map(str, self.classes_))), labels.astype(np.int64)

    def predict(self, X: Any) -> Array:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> Array:
        return torch.cat([p.mean for p in self._predictions(X)]).numpy()

    def predict_set(self, X: Any, level: float = LEVEL) -> Array:
        """Whether each of `classes_` is in the row's set [n, classes]. The rows of every class,
        however rare, have it in their sets at this level."""
        return torch.cat([p.sets for p in self._predictions(X, level)]).numpy()
