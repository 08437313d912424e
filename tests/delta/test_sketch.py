"""The default estimator, and the GGN from random sums of its rows."""

import pytest
import torch
from cases import WIDTHS, mlp, problem
from oracles import Oracle, relative_error

import sigmahat as sh
from sigmahat.core.likelihoods import Likelihood, make_likelihood
from sigmahat.delta import row_matrix


@pytest.mark.parametrize("likelihood", WIDTHS)
def test_the_default_is_the_exact_ggn_on_small_problems(likelihood):
    model, x, y = problem(likelihood)
    delta = sh.Delta.fit(model, (x, y), likelihood=likelihood, l2=0.05, rank=99, sketch=True)
    expected = Oracle(model, x, y, likelihood, 0.05).std(x, "ggn")
    assert relative_error(delta.predict(x).epistemic_std, expected) < 1e-5
    assert not delta.diagnostics.sketched


@pytest.mark.parametrize("scale", [1, 300])
def test_the_quick_sum_of_roots_equals_the_plain_one(scale):
    family = make_likelihood("categorical")
    outputs = torch.randn(20, 7)
    factors = torch.randn(20, 6)
    arguments = scale * outputs.double(), factors.double()
    torch.testing.assert_close(
        family.fisher_sum(*arguments), Likelihood.fisher_sum(family, *arguments)
    )


@pytest.mark.parametrize("rows", [1, 2])
def test_a_sketch_is_near_the_ggn_and_says_what_it_is(rows, monkeypatch, tmp_path):
    model, x, y = mlp(6), torch.randn(4000, 4), torch.randint(6, (4000,))
    monkeypatch.setattr(row_matrix, "QUICK_GGN", rows * 4000 * 72)
    settings = {"likelihood": "categorical", "l2": 0.05, "rank": 99}
    assert sh.Delta.fit(model, (x, y), **settings).estimator == "opg"
    exact = sh.Delta.fit(model, (x, y), estimator="ggn", **settings)
    sh.Delta.fit(model, (x, y), sketch=True, **settings).save(tmp_path)
    sketch = sh.load(tmp_path, model)
    assert (sketch.diagnostics.sketched, exact.diagnostics.sketched) == (True, False)
    stds = (each.predict(x[:50]).epistemic_std for each in (sketch, exact))
    assert 1e-4 < relative_error(*stds) < 0.02
