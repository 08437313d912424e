"""Time a method's first fit, and follow its uncertainty on disturbed and extreme inputs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sigmahat.core import storage
from sigmahat.core.examples import Examples
from sigmahat.core.inputs import row_count, spread_rows
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.evaluate import metrics
from sigmahat.evaluate.probes import extremes, scores_under_shifts
from sigmahat.study.devices import describe, timed
from sigmahat.study.fits import fitted, networks_for
from sigmahat.study.job import Job
from sigmahat.study.method import Method
from sigmahat.study.problem import LearningProblem, on_a_device

TIMED_ROWS = 10_000
_GRID = np.linspace(-6, 6, 481)[:, None]  # far beyond the training data of `cubic`


def run(
    job: Job, data: Path, tuned: Path | None, networks: list[Path], fit: Path | None, found: Path
) -> None:
    method, curves = job.method, []
    arrays: dict[str, Any] = {}
    with on_a_device(job.study, data, tuned) as problem:
        first, test = fitted(method, problem, networks, fit), problem.test
        small = problem.data.thumbnails
        shown = test if small is None else Examples(torch.from_numpy(small), test.targets)
        costs = [_costs(method, name, first, problem, networks, fit) for name in method.chosen]
        predict = partial(method.predict, first, [method.using(first, n) for n in method.chosen])
        shifts = scores_under_shifts(lambda x: map(problem.in_own_units, predict(x)), test)
        for at, (name, p) in enumerate(zip(method.chosen, predict(test.inputs), strict=True)):
            drawn = metrics.curves(p, test.targets, problem.likelihood).items()
            points = [(c, *xy) for c, both in drawn for xy in np.column_stack(both).tolist()]
            points += shifts[at] if shifts and p.epistemic_std.any() else []
            curves += [{"curve": c, "method": name, "x": x, "y": y} for c, x, y in points]
            if job.study.classifies:
                arrays |= {f"extremes/{name}/{k}": v for k, v in extremes(p, shown).items()}
        if job.study.data.source == "cubic":
            arrays |= {f"bands/{k}": v for k, v in _bands(method, predict, problem).items()}
    stored = {name: np.asarray(values) for name, values in arrays.items()}
    job.write(found, {"tables": {"costs": costs, "curves": curves}}, stored)


def _costs(
    method: Method,
    variant: str,
    made: Predictor,
    problem: LearningProblem,
    networks: list[Path],
    fit: Path | None,
) -> dict[str, Any]:
    """A variant that shares its fit with others is fitted again, on its own."""
    here = describe(problem.device)
    record = storage.read_header(fit) if fit else {"seconds": 0.0, "device": here}
    if alone := method.timed_alone(variant):
        method, own = alone, networks_for(alone, problem, networks)
        made, seconds = timed(problem.device, partial(alone.fit, own, problem))
        record = {"seconds": seconds, "device": here}
    row = {
        "method": variant,
        "rank": next(reversed(method.ranks), None),
        "fit_s": record["seconds"],
    }
    row["devices"] = [here, record["device"]]
    return row | _prediction_seconds(method.using(made, variant), problem)


def _prediction_seconds(predictor: Predictor, problem: LearningProblem) -> dict[str, Any]:
    """Those for the training set are scaled up from a part."""
    sample = spread_rows(problem.train.inputs, TIMED_ROWS)
    predictor.predict(spread_rows(sample, 8))  # first calls load parts of torch
    train, test = (
        timed(problem.device, partial(predictor.predict, inputs))[1]
        for inputs in (sample, problem.test.inputs)
    )
    scaled = train * len(problem.train) / row_count(sample)
    return {"predict_train_s": scaled, "predict_test_s": test}


def _bands(
    method: Method, predict: Callable[[Any], list[Prediction]], problem: LearningProblem
) -> dict[str, Any]:
    """Along the one input, in the data's own units."""
    encoder, train = problem.data.encoder, problem.train
    along = zip(
        method.chosen, map(problem.in_own_units, predict(encoder.inputs(_GRID))), strict=True
    )
    return {
        "x": _GRID,
        "train_x": np.asarray(train.inputs) * encoder.feature_scale + encoder.feature_mean,
        "train_y": encoder.in_own_units(train.targets.numpy()),
        **{
            f"method/{k}": torch.cat([p.mean, p.epistemic_std, p.aleatoric_std], 1)
            for k, p in along
        },
    }
