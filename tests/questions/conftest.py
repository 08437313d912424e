"""Small predictors of every method, on networks that need no training."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from cases import WIDTHS, mlp, problem

import sigmahat as sh


@cache
def _fitted(method, likelihood, weights="all"):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model, x, y = problem(likelihood)
        if method.startswith("calibrated"):
            base = _fitted(method.split()[1], likelihood, weights)
            return sh.calibrate(base, (torch.randn_like(x), y), 0.8)
        if method in ("bootstrap", "ensemble"):
            networks = [mlp(WIDTHS[likelihood]) for _ in range(3)]
            given = {"noise": 0.5} if likelihood == "gaussian" else {}
            wrapped = sh.Ensemble.wrap(
                networks, likelihood=likelihood, resample=method == "bootstrap", **given
            )
            if wrapped.likelihood.classifies:
                return wrapped
            outputs = wrapped.predict(x).mean.shape[1]
            return replace(wrapped, variance_scale=1.7, variance_floor=[0.2] * outputs)
        settings = {"l2": 0.05, "rank": 6, "weights": weights}
        if method == "hybrid":
            return sh.Hybrid.from_ensemble(_fitted("ensemble", likelihood)[:2], (x, y), **settings)
        return sh.Delta.fit(model, (x, y), likelihood=likelihood, estimator=method, **settings)


@pytest.fixture
def fitted():
    return _fitted
