"""Curvature matrices that are formed unit by unit, against those from rows and from products."""

import pytest
import torch
from cases import WIDTHS, Wired, mlp, targets
from oracles import relative_error
from torch import nn

import sigmahat as sh
from sigmahat.delta import hessian, row_spectrum, unit_gram, unit_hessian


def skipping(width):
    """Its layers run in another order than they are defined in, and one has no bias."""

    def wiring(m, x):
        hidden = m.first(x).relu()
        return m.last(m.middle(hidden).tanh() * hidden + m.beside(x))

    layers = {"last": nn.Linear(5, width), "middle": nn.Linear(5, 5, bias=False)}
    return Wired(wiring, **layers, first=nn.Linear(4, 5), beside=nn.Linear(4, 5))


def branching(m, x):
    hidden = m.first(x).tanh()
    return m.last(hidden) if len(x) != 16 else m.last(hidden[:, None].expand(-1, 2, -1)).mean(1)


@pytest.fixture
def compared(monkeypatch):
    """Fits by units and without them, and says whether each matrix was formed by units."""

    def compare(model, likelihood):
        x, y, formed = torch.randn(40, 4), targets(likelihood, 40), []
        settings = {"likelihood": likelihood, "l2": 0.1, "rank": 500}

        def stds():
            fit = sh.Delta.fit(model.double(), (x, y), estimator=["ggn", "hessian"], **settings)
            variants = [fit, fit.using(estimator="hessian")]
            return torch.stack([p.epistemic_std for p in fit.predict_each(variants, x[:5])])

        def note(owner, name):
            def noted(*args):
                formed.append((matrix := original(*args)) is not None)
                return matrix

            original = getattr(owner, name)
            monkeypatch.setattr(owner, name, noted)

        def choose(by_units):
            monkeypatch.setattr(row_spectrum, "gram_work", lambda _: by_units)
            monkeypatch.setattr(hessian, "is_quicker_by_units", lambda *_: by_units)

        monkeypatch.setattr(row_spectrum, "cheapest_route", lambda *_: "weights")
        for module in (unit_gram, unit_hessian):
            monkeypatch.setattr(module, "EXAMPLES_AT_ONCE", 24)
        note(row_spectrum, "gram_by_units")
        note(hessian.HessianSpectrum, "_whole")
        choose(False)
        plain = stds()
        choose(True)
        assert relative_error(stds(), plain) < 1e-9
        return formed

    return compare


@pytest.mark.parametrize("likelihood", WIDTHS)
def test_they_equal_the_plain_matrices(compared, likelihood):
    assert compared(skipping(WIDTHS[likelihood]), likelihood) == [True, True]


def test_a_frozen_layer_and_a_frozen_bias(compared):
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh(), mlp())
    model[2][0].bias.requires_grad_(False)
    assert compared(model, "categorical") == [True, True]


def test_a_batch_that_takes_another_branch_falls_back(compared):
    model = Wired(branching, first=nn.Linear(4, 5), last=nn.Linear(5, 3))
    assert compared(model, "categorical") == [False, False]


def test_a_hessian_that_disagrees_with_its_product_is_not_used(compared, monkeypatch):
    right = hessian.hessian_by_units
    monkeypatch.setattr(hessian, "hessian_by_units", lambda *args: 1.001 * right(*args))
    assert compared(mlp(), "categorical") == [True, False]


@pytest.mark.parametrize(("estimator", "expected"), [("ggn", 1), ("hessian", 1), ("opg", 0)])
def test_a_classifier_goes_by_units_unless_it_has_one_row_each(monkeypatch, estimator, expected):
    made, finished = [], unit_gram.UnitMatrix.finished
    monkeypatch.setattr(unit_gram.UnitMatrix, "finished", lambda m: made.append(m) or finished(m))
    data, settings = (torch.randn(400, 20), torch.arange(400) % 10), {"l2": 0.1, "rank": 100}
    sh.Delta.fit(mlp(10, 20, 8), data, likelihood="categorical", estimator=estimator, **settings)
    assert len(made) == expected
