"""The GGN from random sums of its rows."""

import pytest
import torch
from cases import WIDTHS, mlp, problem, targets
from oracles import Oracle, relative_error

import sigmahat as sh
from sigmahat.core.likelihoods import make_likelihood
from sigmahat.delta import request


@pytest.mark.parametrize("likelihood", WIDTHS)
def test_a_small_ggn_is_never_sketched(likelihood):
    model, x, y = problem(likelihood)
    delta = sh.Delta.fit(
        model, (x, y), likelihood=likelihood, l2=0.05, estimator="ggn", rank=99, sketch=True
    )
    expected = Oracle(model, x, y, likelihood, 0.05).std(x, "ggn")
    assert relative_error(delta.predict(x).epistemic_std, expected) < 1e-5
    assert not delta.diagnostics.sketched


@pytest.mark.parametrize("scale", [1, 300])
def test_the_roots_make_up_the_curvature_of_a_softmax(scale):
    family = make_likelihood("categorical")
    outputs = scale * torch.randn(20, 7).double()
    roots, p = family.fisher_sum(outputs, torch.eye(6).double()[:, None]), outputs.softmax(1)
    curvature = p.diag_embed() - p[:, :, None] * p[:, None]
    torch.testing.assert_close(torch.einsum("rni,rnj->nij", roots, roots), curvature)


@pytest.mark.parametrize("rows", [2, 3])
def test_a_sketch_is_near_the_ggn_and_says_what_it_is(rows, monkeypatch, tmp_path):
    model, x, y = mlp(6), torch.randn(4000, 4), torch.randint(6, (4000,))
    monkeypatch.setattr("sigmahat.delta.problem.QUICK_GGN", rows * 4000 * 72)
    settings = {"likelihood": "categorical", "l2": 0.05, "estimator": "ggn", "rank": 99}
    exact = sh.Delta.fit(model, (x, y), **settings)
    sh.Delta.fit(model, (x, y), sketch=True, **settings).save(tmp_path)
    sketch = sh.load(tmp_path, model)
    assert (sketch.diagnostics.sketched, exact.diagnostics.sketched) == (True, False)
    stds = (each.predict(x[:50]).epistemic_std for each in (sketch, exact))
    assert 1e-4 < relative_error(*stds) < 0.02


@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize("likelihood", WIDTHS)
def test_whitened_residuals_give_the_gradient(likelihood, scale):
    family, outputs = (
        make_likelihood(likelihood),
        scale * torch.randn(50, WIDTHS[likelihood]).double(),
    )
    y = targets(likelihood, 50)
    gradient = family.fisher_sum(outputs, family.whitened_residuals(outputs, y))
    torch.testing.assert_close(gradient, family.nll_gradient(outputs, y))


@pytest.mark.parametrize("drawn", [None, 2000])
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_the_default_sketches_a_large_ggn_and_stays_near(likelihood, drawn, monkeypatch):
    x, model = torch.randn(4000, 4), mlp(6)
    y = 3 * mlp(6)(x).detach() + torch.randn(4000, 6)
    y = y.argmax(1) if likelihood == "categorical" else y
    loss = torch.nn.CrossEntropyLoss() if likelihood == "categorical" else torch.nn.MSELoss()
    optimiser = torch.optim.Adam(model.parameters(), 0.03, weight_decay=0.003)
    for _ in range(200):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    exact = sh.Delta.fit(model, (x, y), likelihood=likelihood)
    monkeypatch.setattr("sigmahat.delta.problem.QUICK_GGN", 0)
    monkeypatch.setattr(request, "_ENOUGH_ROWS", drawn or 10**6)
    sketch = sh.Delta.fit(model, (x, y), likelihood=likelihood)
    assert (sketch.diagnostics.sketched, exact.diagnostics.sketched) == (True, False)
    stds = (each.predict(x[:50]).epistemic_std for each in (sketch, exact))
    assert 1e-4 < relative_error(*stds) < (0.1 if drawn else 0.05)
