"""Weights by class for a study's training rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sigmahat.core.choices import require_choice
from sigmahat.data.splits import Splits


def weighted_by_class(splits: Splits, class_weight: str | Mapping[str, float]) -> Splits:
    """`balanced` gives every class the same total weight. A class that is not named has one."""
    names = splits.encoder.class_names
    if splits.y_train.size > len(splits.y_train):
        raise ValueError("data.class_weight needs one target. For several, use data.weight.")
    labels = (
        np.concatenate([splits.y_train, splits.y_calibration, splits.y_test]).ravel().astype(int)
    )
    rows = np.ones(len(labels)) if splits.weights is None else splits.weights
    names, trained = names or ["0", "1"], slice(len(splits.y_train))
    if isinstance(class_weight, str):
        totals = np.bincount(labels[trained], rows[trained], len(names))
        table = totals.max() / np.where(totals > 0, totals, totals.max())
    else:
        for name in class_weight:
            require_choice("class in data.class_weight", name, names)
        table = np.array([class_weight.get(name, 1.0) for name in names])
    return replace(splits, weights=rows * table[labels[: len(rows)]])
