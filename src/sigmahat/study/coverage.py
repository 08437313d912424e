"""How often intervals and class sets hold the truth, within each class and each category."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sigmahat.core.storage import Array
from sigmahat.data.splits import Splits
from sigmahat.evaluate.calibration import CalibratedPrediction
from sigmahat.evaluate.metrics import regions
from sigmahat.study.problem import LearningProblem

COLUMNS = ("method", "kind", "column", "value", "rows", "conformal_coverage", "conformal_size")


def coverage_rows(
    method: str, p: CalibratedPrediction, problem: LearningProblem
) -> Iterator[dict[str, Any]]:
    """Of a prediction for the test set. With several targets, means over them."""
    known = problem.likelihood.known(problem.test.targets).numpy()
    found = [each.numpy() for each in regions(*problem.as_served(p), problem.likelihood)]
    for kind, column, value, rows in _groups(problem.data):
        if (counted := known & rows[:, None]).any():
            means = (float(each[counted].mean()) for each in found)
            cells = method, kind, column, value, int(rows.sum()), *means
            yield dict(zip(COLUMNS, cells, strict=True))


def _groups(data: Splits) -> Iterator[tuple[str, str, str, Array]]:
    encoder = data.encoder
    for number, name in enumerate(encoder.class_names):
        yield "class", encoder.target_names[0], name, np.ravel(data.y_test) == number
    places = {name: at for at, name in enumerate(encoder.feature_names)}
    for column in encoder.columns:
        for label in column.categories:
            yield (
                "category",
                column.name,
                label,
                data.x_test[:, places[f"{column.name}={label}"]] > 0,
            )
