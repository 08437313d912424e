"""Time a method's first fit, and follow its uncertainty on disturbed and extreme inputs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sigmahat.loading  # noqa: F401 (loads every method before the job is forked)
from sigmahat.core import storage
from sigmahat.core.examples import row_count, spread_rows
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.evaluate import metrics
from sigmahat.evaluate.probes import extremes, scores_under_shifts
from sigmahat.study.devices import describe, timed
from sigmahat.study.fits import fitted, networks_for
from sigmahat.study.job import Job
from sigmahat.study.problem import LearningProblem, on_a_device

TIMED_ROWS = 10_000
_GRID = np.linspace(-6, 6, 481)[:, None]  # far beyond the training data of `cubic`


def run(
    job: Job, data: Path, tuned: Path | None, networks: list[Path], fit: Path | None, found: Path
) -> None:
    method, costs, curves = job.method, [], []
    arrays: dict[str, Any] = {}
    with on_a_device(job.study, data, tuned) as problem:
        first, own = fitted(method, problem, networks, fit), networks_for(method, problem, networks)
        for name in method.chosen:
            alone, made, predictor = method.timed_alone(name), first, method.using(first, name)
            cost = storage.read_header(fit) if fit and not alone else {"seconds": 0.0}
            if alone:
                made, cost["seconds"] = timed(problem.device, partial(alone.fit, own, problem))
            charged, devices = alone or method, {describe(problem.device), cost.get("device")}
            costs.append(
                {"method": name, "rank": next(reversed(charged.ranks), None)}
                | {"fit_s": cost["seconds"], "devices": list(filter(None, devices))}
                | _prediction_seconds(charged.using(made, name), problem)
            )
            p = predictor.predict(problem.test.inputs)
            points = _curves(predictor, p, problem)
            curves += [{"curve": c, "method": name, "x": x, "y": y} for c, x, y in points]
            if job.study.classifies:
                arrays |= {f"extremes/{name}/{k}": v for k, v in extremes(p, problem.test).items()}
            if job.study.data.source == "cubic":
                arrays |= {f"bands/{k}": v for k, v in _bands(name, predictor, problem).items()}
    stored = {name: np.asarray(values) for name, values in arrays.items()}
    job.write(found, {"tables": {"costs": costs, "curves": curves}}, stored)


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


def _curves(
    predictor: Predictor, p: Prediction, problem: LearningProblem
) -> Iterator[tuple[str, float, float]]:
    for curve, (xs, ys) in metrics.curves(p, problem.test.targets, problem.likelihood).items():
        yield from ((curve, float(x), float(y)) for x, y in zip(xs, ys, strict=True))
    if p.epistemic_std.any():
        test = problem.test
        yield from scores_under_shifts(lambda x: problem.in_own_units(predictor.predict(x)), test)


def _bands(name: str, predictor: Predictor, problem: LearningProblem) -> dict[str, Any]:
    """Along the one input, in the data's own units."""
    encoder, train = problem.data.encoder, problem.train
    p = problem.in_own_units(predictor.predict(encoder.inputs(_GRID)))
    return {
        "x": _GRID,
        "train_x": np.asarray(train.inputs) * encoder.feature_scale + encoder.feature_mean,
        "train_y": encoder.in_own_units(train.targets.numpy()),
        f"method/{name}": torch.cat([p.mean, p.epistemic_std, p.aleatoric_std], 1),
    }
