"""Time a method's first fit, and follow its uncertainty on disturbed and extreme inputs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import sigmahat.loading  # noqa: F401 (loads every method before the job is forked)
from sigmahat.core import storage
from sigmahat.core.examples import row_count, spread_rows, tensors_in
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.evaluate import metrics
from sigmahat.evaluate.shifts import shifted
from sigmahat.study.devices import describe, timed
from sigmahat.study.fits import fitted, networks_for
from sigmahat.study.job import Job
from sigmahat.study.problem import LearningProblem, on_a_device

TIMED_ROWS, SHIFTED_ROWS, EXTREMES = 10_000, 300, 12
_GRID = np.linspace(-6, 6, 481)[:, None]  # far beyond the training data of `cubic`


def run(
    job: Job, data: Path, tuned: Path | None, networks: list[Path], fit: Path | None, found: Path
) -> None:
    method, costs, curves, arrays = job.method, {}, [], {}
    with on_a_device(job.study, data, tuned) as problem:
        first, own = fitted(method, problem, networks, fit), networks_for(method, problem, networks)
        record = storage.read_header(fit) if fit else {"seconds": 0.0}
        for name in method.chosen:
            predictor = method.using(first, name)
            charged, made, seconds = method.timed_alone(name), first, record["seconds"]
            devices = [describe(problem.device), *[record.get("device")] * (not charged)]
            if charged:
                made, seconds = timed(problem.device, partial(charged.fit, own, problem))
            charged = charged or method
            costs[name] = {
                "rank": charged.ranks[-1] if charged.ranks else None,
                "fit_s": seconds,
                "devices": list(filter(None, devices)),
                **_prediction_seconds(charged.using(made, name), problem),
            }
            p = predictor.predict(problem.test.inputs)
            points = _curves(predictor, p, problem)
            curves += [{"curve": c, "method": name, "x": x, "y": y} for c, x, y in points]
            if job.study.classifies:
                arrays |= {f"extremes/{name}/{k}": v for k, v in _extremes(p, problem).items()}
            if job.study.data.source == "cubic":
                arrays |= {f"bands/{k}": v for k, v in _bands(name, predictor, problem).items()}
    stored = {name: np.asarray(values) for name, values in arrays.items()}
    job.write(found, {"costs": costs, "curves": curves}, stored)


def _prediction_seconds(predictor: Predictor, problem: LearningProblem) -> dict[str, float]:
    """Those for the training set are scaled up from a part."""
    sample = spread_rows(problem.train.inputs, TIMED_ROWS)
    predictor.predict(spread_rows(sample, 8))  # first calls load parts of torch
    train, test = (
        timed(problem.device, partial(predictor.predict, inputs))[1]
        for inputs in (sample, problem.test.inputs)
    )
    return {
        "predict_train_s": train * len(problem.train) / row_count(sample),
        "predict_test_s": test,
    }


def _curves(
    predictor: Predictor, p: Prediction, problem: LearningProblem
) -> Iterator[tuple[str, float, float]]:
    for curve, (xs, ys) in metrics.curves(p, problem.test.targets, problem.likelihood).items():
        yield from ((curve, float(x), float(y)) for x, y in zip(xs, ys, strict=True))
    cases = list(shifted(*tensors_in(spread_rows(problem.test.inputs, SHIFTED_ROWS))))
    if cases and p.epistemic_std.any():
        moved = problem.in_own_units(predictor.predict(torch.cat([case[2] for case in cases])))
        for (kind, size, _), score in zip(cases, moved.score.chunk(len(cases)), strict=True):
            yield kind, size, float(score.mean())


def _extremes(p: Prediction, problem: LearningProblem) -> dict[str, Tensor]:
    """The most certain test inputs, then the least."""
    (inputs,), targets = tensors_in(problem.test.inputs), problem.test.targets
    order, count = p.score.argsort(stable=True), min(EXTREMES, (len(inputs) + 1) // 2)
    rows = torch.cat([order[:count], order[-count:].flip(0)])
    guesses = p.mean.argmax(1) if targets.ndim == 1 else p.mean[:, 0].round()
    labels = targets.view(len(targets), -1)[:, 0]
    parts = {
        "inputs": inputs,
        "labels": labels.long(),
        "guesses": guesses.long(),
        "scores": p.score,
    }
    return {name: values[rows] for name, values in parts.items()}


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
