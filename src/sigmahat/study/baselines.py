"""What a table's test rows score without a network: by a constant, and by a linear model."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sigmahat.core.prediction import Prediction
from sigmahat.core.storage import Array
from sigmahat.study.problem import LearningProblem

_METRICS = ("accuracy", "auc", "rmse", "nll", "brier", "crps")
_MOST_VALUES, _LEAST_ROWS = 2_000_000, 1000


def baseline_scores(problem: LearningProblem) -> Iterator[dict[str, Any]]:
    """Both learn from the training and calibration rows, or from a sample of very many."""
    rows = problem.train_and_calibration
    rows = rows.spread(max(_LEAST_ROWS, _MOST_VALUES // problem.data.input_shape[0]))
    x, y, new = np.asarray(rows.inputs), rows.targets.numpy(), np.asarray(problem.test.inputs)
    for name, width in (("constant", 0), ("linear", x.shape[1])):
        if y.ndim == 1:
            mean = _probabilities(x[:, :width], y, new[:, :width], problem.data.classes)
            noise = np.zeros_like(mean)
        else:
            fit = _yes_or_no if problem.study.classifies else _quantity
            known = (~np.isnan(column) for column in y.T)
            parts = (fit(x[k, :width], y[k, at], new[:, :width]) for at, k in enumerate(known))
            mean, noise = map(np.column_stack, zip(*parts, strict=True))
        none = torch.zeros(mean.shape)
        scores = problem.scores(
            Prediction(torch.tensor(mean), none, torch.tensor(noise), none, none)
        )
        yield from (
            {"baseline": name, "metric": k, "value": scores[k]} for k in _METRICS if k in scores
        )


def _probabilities(x: Array, labels: Array, new: Array, classes: int) -> Array:
    from sklearn.linear_model import LogisticRegression  # slow to import, and only tables need it

    shares = (np.bincount(labels, minlength=classes) + 0.5) / (len(labels) + classes / 2)
    found = np.tile(shares, (len(new), 1))
    if x.size and len(seen := np.unique(labels)) > 1:
        with warnings.catch_warnings(action="ignore"):  # nearly converged is good enough here
            model = LogisticRegression(max_iter=200).fit(x, labels)
        found[:, seen] = model.predict_proba(new) * shares[seen].sum()
    return found


def _yes_or_no(x: Array, y: Array, new: Array) -> tuple[Array, Array]:
    return _probabilities(x, y.round().astype(int), new, 2)[:, 1], np.zeros(len(new))


def _quantity(x: Array, y: Array, new: Array) -> tuple[Array, Array]:
    """The noise of ridge regression is that of its leave-one-out errors."""
    from sklearn.linear_model import RidgeCV

    if not x.size:
        return np.full(len(new), y.mean(), float), np.full(len(new), y.std(), float)
    model = RidgeCV(np.logspace(-3, 4, 8)).fit(x.astype(float), y)
    return model.predict(new), np.full(len(new), max(-model.best_score_, 1e-12) ** 0.5)
