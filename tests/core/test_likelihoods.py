"""A likelihood of the user's own, and what scores and intervals make of one."""

from functools import partial

import numpy as np
import pytest
import torch
from cases import problem
from hypothesis import given
from hypothesis import strategies as st
from oracles import distribution, relative_error
from scipy import stats
from torch import distributions, nn

import sigmahat as sh
from sigmahat.core.likelihoods import Poisson, base


class Like(sh.Likelihood):
    def __init__(self, built_in):
        self.built_in = built_in

    def distribution(self, outputs):
        if self.built_in == "poisson":
            return distributions.Poisson(outputs.exp())
        return distribution(self.built_in, outputs)


class Gamma(sh.Likelihood):
    def distribution(self, outputs):
        return distributions.Gamma(3.0, 3.0 / outputs.exp())


@pytest.mark.parametrize("name", ["poisson", "heteroscedastic", "bernoulli"])
def test_a_distribution_gives_what_the_closed_forms_give(name):
    model, x, y = problem("gaussian" if name == "poisson" else name)
    y = y.abs().round() if name == "poisson" else y
    if y.shape[1] > 1:
        y[::3, 0] = torch.nan
    settings = {"l2": 0.05, "estimator": ["ggn", "jackknife", "hessian"], "rank": 999}
    own, known = (sh.Delta.fit(model, (x, y), likelihood=e, **settings) for e in (Like(name), name))
    for estimator in settings["estimator"]:
        p, q = (each.using(estimator=estimator).predict(x) for each in (own, known))
        assert relative_error(p.epistemic_std, q.epistemic_std) < 1e-3
        assert relative_error(p.total_std, q.total_std) < 1e-3


@given(st.floats(-4, 9), st.floats(0, 0.5))
def test_counts_have_a_negative_binomials_scores_and_intervals(log_rate, doubt):
    rate = float(np.exp(log_rate))
    variance = rate + (doubt * rate) ** 2 + 1e-6 * rate**2 + 1e-4 * rate
    truth = stats.nbinom(rate**2 / (variance - rate), rate / variance)
    mean, y = torch.tensor([[rate]], dtype=torch.float64), truth.ppf(0.7)
    predictive = Poisson().predictive(mean, mean * 0 + variance**0.5, None)
    assert float(predictive.losses(mean * 0 + y)) == pytest.approx(-truth.logpmf(y), abs=1e-5)
    ends = [float(end) for end in predictive.intervals([0.9])]
    assert ends == pytest.approx(
        truth.interval(0.9), abs=int(variance > 1e3) + 0.01 * variance**0.5
    )
    grid = np.arange(truth.ppf(1 - 1e-12) + 1)
    crps = np.square(truth.cdf(grid) - (grid >= y)).sum()
    assert float(predictive.crps(mean * 0 + y)) == pytest.approx(crps, rel=0.02, abs=1e-6)


def test_a_skewed_distribution_has_its_own_intervals():
    raw = torch.tensor([[-3.0], [5.0]]).double()
    predictive = Gamma().predictive(raw.exp(), raw.exp() / 3**0.5, raw)
    truth = stats.gamma(3, scale=raw.exp().numpy() / 3)
    np.testing.assert_allclose(
        torch.cat(predictive.intervals([0.9])), truth.interval(0.9), rtol=1e-3
    )
    np.testing.assert_allclose(predictive.losses(raw.exp()), -truth.logpdf(raw.exp()), atol=1e-6)


def test_a_doubt_far_larger_than_the_mean_gives_a_finite_interval():
    raw = torch.zeros(1, 1).double()
    lower, upper = Gamma().predictive(raw.exp(), raw + 1e9, raw).intervals([0.9])
    assert 0 <= lower < 1e-9 < 1e9 < upper < torch.inf


@pytest.mark.parametrize("likelihood", ["poisson", Gamma()])
def test_every_method_calibrates_within_what_the_target_can_be(likelihood, tmp_path, monkeypatch):
    def sample(count):
        x = torch.randn(count, 1)
        return x, (Poisson() if likelihood == "poisson" else likelihood).distribution(x).sample()

    make, recipe = partial(nn.Linear, 1, 1), {"members": 2, "steps": 100, "learning_rate": 0.1}
    hybrid = sh.Hybrid.fit(make, sample(200), likelihood=likelihood, **recipe)
    for predictor in (hybrid.ensemble, hybrid.jackknives[0].tune_l2(sample(20)), hybrid):
        calibrated, test = sh.calibrate(predictor, sample(400)), sample(400)
        p, scores = calibrated.predict(test[0]), sh.quality(calibrated, test)
        assert p.lower.min() >= 0
        assert 0.86 < scores["conformal_coverage"] < 0.97
        assert scores["coverage"] > 0.91
    calibrated.save(tmp_path)
    type("Gamma", (Like,), {"__module__": "elsewhere"})  # a namesake is not taken for it
    assert sh.load(tmp_path, make).predict(test[0]).upper.equal(p.upper)
    if likelihood != "poisson":
        monkeypatch.setattr(base, "_subclasses", {})
        with pytest.raises(ValueError, match="Define or import that class"):
            sh.load(tmp_path, make)


def test_a_subclass_is_told_what_it_lacks():
    model, x, y = problem("gaussian")
    with pytest.raises(NotImplementedError, match="distribution"):
        sh.Delta.fit(model, (x, y), likelihood=sh.Likelihood())
    with pytest.raises(ValueError, match="support"):
        sh.Delta.fit(model, (x, y), likelihood=Gamma())
    with pytest.raises(TypeError, match="an instance"):
        sh.Delta.fit(model, (x, y), likelihood=Gamma)
