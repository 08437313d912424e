"""Score every method on the test set, on unfamiliar inputs and on shifted ones."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmahat.core import storage
from sigmahat.core.examples import spread_rows, tensors_in
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.evaluate import metrics
from sigmahat.evaluate.shifts import shifted
from sigmahat.pipeline.compute import claimed_device, describe
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.methods import Methods, StoredMethods
from sigmahat.pipeline.plan import Plan

SHIFTED_ROWS, EXTREMES = 300, 12
Point = tuple[str, str, float, float]
"""Curve, method, x, y."""


def run(plan: Plan) -> None:
    study = plan.study
    arrays: dict[str, Any] = {}
    found: dict[str, Any] = {"quality": {}, "seconds": {}, "curves": []}
    with claimed_device(study.compute) as device:
        materials = Materials.of(plan, device)
        methods, test = StoredMethods(plan, materials), materials.test
        others = [storage.read(path).arrays["inputs"] for path in plan.results("second_set")]
        shifts = list(shifted(*tensors_in(spread_rows(test.inputs, SHIFTED_ROWS))))
        for name in study.methods:
            predictor = methods[name]
            if name == "bootstrap" or name.startswith("delta_"):  # timed in their own stages
                p = predictor.predict(test.inputs)
            else:
                p, found["seconds"][name] = materials.timed(predictor.predict)
            found["quality"][name] = _scores(methods, predictor, p)
            for inputs in others:
                pair = p, predictor.predict(inputs)
                found["quality"][name] |= metrics.unfamiliarity(*pair, predictor.likelihood)
            found["curves"] += _curves(name, predictor, p, materials, shifts)
            arrays |= {f"std/{name}": p.epistemic_std, f"max_error/{name}": p.error.max()}
            if study.classifies and name == f"delta_{study.delta.estimators[0]}":
                arrays |= _extremes(p, test.inputs, test.targets)
        if "ensemble" in study.methods:
            found["curves"] += _by_members(methods)
        if "bands" in plan.figure_names:
            arrays |= _bands(methods)
        encoder = materials.splits.encoder
        names = {"classes": encoder.class_names, "features": encoder.feature_names}
        found |= {"device": describe(device), "notes": materials.splits.notes, **names}
        found |= {"l2": methods.delta.l2, "calibration_rows": len(materials.calibration)}
    stored = {name: np.asarray(values) for name, values in arrays.items()}
    storage.write(plan.result("assess"), plan.header("assess") | found, stored)


def _scores(methods: Methods, predictor: Predictor, p: Prediction) -> dict[str, float]:
    scores = methods.test_scores(p, predictor)
    if methods.can_calibrate:
        calibration = methods.calibration(predictor)
        after = methods.test_scores(calibration.apply(p, predictor.likelihood), predictor)
        scores |= {f"calibrated_{k}": after[k] for k in ("nll", "ece", "coverage") if k in after}
        scores |= {name: value for name, value in after.items() if name.startswith("conformal")}
        factors = calibration.variance_scale or [calibration.temperature]
        scores["temperature" if methods.study.classifies else "variance_scale"] = fmean(factors)
    return scores


def _curves(
    name: str, predictor: Predictor, p: Prediction, materials: Materials, cases: list[Any]
) -> Iterator[Point]:
    for curve, (xs, ys) in metrics.curves(p, materials.test.targets, predictor.likelihood).items():
        yield from ((curve, name, float(x), float(y)) for x, y in zip(xs, ys, strict=True))
    if cases and p.epistemic_std.any():
        moved = materials.in_own_units(predictor.predict(torch.cat([case[2] for case in cases])))
        for (kind, size, _), score in zip(cases, moved.score.chunk(len(cases)), strict=True):
            yield kind, name, size, float(score.mean())


def _by_members(methods: Methods) -> Iterator[Point]:
    ensemble = methods.population("ensemble", methods.study.ensemble.members)
    for size in sorted(
        {*range(1, min(10, len(ensemble))), *range(len(ensemble), 9, -10), len(ensemble)}
    ):
        scores = methods.test_scores(
            ensemble[:size].predict(methods.materials.test.inputs), ensemble
        )
        scores |= {"error": 1 - scores["accuracy"]} if "accuracy" in scores else {}
        for metric in ("error", "rmse", "nll", "brier", "crps"):
            if metric in scores:
                yield f"members_{metric}", "ensemble", size, scores[metric]


def _extremes(p: Prediction, inputs: Any, targets: Tensor) -> dict[str, Any]:
    """The most certain test inputs, then the least."""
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
    return {f"extremes/{name}": values[rows] for name, values in parts.items()}


def _bands(methods: Methods) -> dict[str, Any]:
    """Each method along the one input, far beyond the training data, in the data's own units."""
    materials, grid = methods.materials, np.linspace(-6, 6, 481)[:, None]
    encoder, train = materials.splits.encoder, materials.train
    arrays = {
        "x": grid,
        "train_x": np.asarray(train.inputs) * encoder.feature_scale + encoder.feature_mean,
        "train_y": encoder.in_own_units(train.targets.numpy()),
    }
    for name in methods.study.methods:
        p = materials.in_own_units(methods[name].predict(encoder.inputs(grid)))
        arrays[f"method/{name}"] = torch.cat([p.mean, p.epistemic_std, p.aleatoric_std], 1).numpy()
    return {f"bands/{name}": values for name, values in arrays.items()}
