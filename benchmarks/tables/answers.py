"""What a contender answers for the test rows, and its scores."""

import math
from typing import NamedTuple

import numpy as np

LEVEL = 0.9


class Intervals(NamedTuple):
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def scores(self, y):
        missed = np.maximum(self.lower - y, 0) + np.maximum(y - self.upper, 0)
        return {
            "loss": np.sqrt(np.mean((y - self.mean) ** 2)),
            "interval_score": np.mean(self.upper - self.lower + 2 / (1 - LEVEL) * missed),
            "coverage": np.mean(missed == 0),
        }


class Classes(NamedTuple):
    names: np.ndarray
    probabilities: np.ndarray
    sets: np.ndarray | None = None

    def scores(self, y):
        own = y.astype(str)[:, None] == np.asarray(self.names).astype(str)
        scores = {"loss": -np.log(self.probabilities[own].clip(1e-15)).mean()}
        if self.sets is None:
            return scores
        return scores | {
            "coverage": self.sets[own].mean(),
            "worst_class": ((self.sets & own).sum(0) / own.sum(0)).min(),
            "set_size": self.sets.sum(1).mean(),
        }


def conformal_quantile(scores):
    return np.sort(scores)[math.ceil((len(scores) + 1) * LEVEL) - 1]
