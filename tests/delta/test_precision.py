"""float32 is kept only where it gives the float64 answer."""

import pytest
import torch
from oracles import Oracle
from torch import nn

import sigmahat as sh
from sigmahat.delta import fitting, row_spectrum
from sigmahat.delta.eigensolver import TOLERANCE

SETTINGS = {"likelihood": "gaussian", "noise": 1, "l2": 0.01, "rank": 10, "estimator": "ggn"}


@pytest.fixture(autouse=True)
def _as_for_a_large_problem(monkeypatch):
    monkeypatch.setattr(fitting, "_SMALL_WORK", 0)


def steep(tail, features=120):
    """λ₁/λ is about 50,000, and the tenth eigenvalue is near `tail`."""
    variances = torch.cat([torch.tensor([500.0, 100]), tail * 10 / torch.arange(3, features + 1)])
    axes = torch.linalg.qr(torch.randn(features, features))[0]
    x = torch.randn(300, features) * variances.sqrt() @ axes
    return nn.Linear(features, 1, bias=False), x, torch.randn(300, 1)


def precision(delta):
    return delta._curvature.dtype


@pytest.mark.parametrize("route", ["weights", "kernel", "stored"])
def test_float32_suffices_while_the_last_eigenvalue_is_large(monkeypatch, route):
    monkeypatch.setattr(row_spectrum, "cheapest_route", lambda *_: route)
    model, x, y = steep(tail=0.2)
    delta = sh.Delta.fit(model, (x, y), **SETTINGS)
    oracle = Oracle(model, x, y, "gaussian", 0.01, 1)
    assert precision(delta) == torch.float32
    assert delta.eigenvalues[0] / 0.01 > 4e4
    values, vectors = oracle.approximation("ggn")
    assert (delta.eigenvalues / values[:10] - 1).abs().max() < 1e-3
    p = delta.predict(x[:50])
    assert (p.epistemic_std / oracle.std(x[:50], "ggn", 10) - 1).abs().max() < 1e-3
    # Along an eigenvector the remainder is nothing but rounding.
    worst = vectors.T[:2].float()
    p, exact = delta.predict(worst), oracle.std(worst, "ggn")
    assert (p.epistemic_std / exact - 1).abs().max() < 5e-3
    assert (p.std_lower <= exact * (1 + 1e-6)).all()
    assert (exact < p.std_upper).all()


def test_a_small_last_eigenvalue_starts_the_search_again_in_float64():
    model, x, y = steep(tail=1e-3)
    delta = sh.Delta.fit(model, (x, y), **SETTINGS)
    expected = Oracle(model, x, y, "gaussian", 0.01, 1).std(x[:50], "ggn", 10)
    assert precision(delta) == torch.float64
    assert (delta.predict(x[:50]).epistemic_std / expected - 1).abs().max() < 1e-5


@pytest.mark.parametrize("route", ["weights", "stored", "streamed"])
def test_float32_stays_where_its_rounding_proves_smaller_than_feared(monkeypatch, route):
    monkeypatch.setattr(row_spectrum, "cheapest_route", lambda *_: route)
    model, x, y = steep(tail=0.04, features=900)
    delta = sh.Delta.fit(model, (x, y), **SETTINGS)
    assert precision(delta) == torch.float32
    assert delta.eigenvalues[0] / delta.eigenvalues[-1] * torch.finfo().eps > TOLERANCE
    expected = Oracle(model, x, y, "gaussian", 0.01, 1).std(x[:50], "ggn", 10)
    assert (delta.predict(x[:50]).epistemic_std / expected - 1).abs().max() < 1e-3


def test_a_budget_too_small_for_float64_runs_in_float32_and_warns_only_if_that_matters():
    settings = SETTINGS | {"memory_gb": 1e-4}
    model, x, y = steep(tail=0.2)
    assert precision(sh.Delta.fit(model, (x, y), **settings)) == torch.float32
    model, x, y = steep(tail=1e-3)
    with pytest.warns(UserWarning, match="relative residual of 0.00[3-9].*Raise memory_gb"):
        sh.Delta.fit(model, (x, y), **settings)
