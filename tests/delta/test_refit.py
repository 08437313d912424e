"""The default estimator, against a dense oracle, closed forms and real bootstraps."""

import json
import re
import warnings

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from cases import WIDTHS, mlp, problem, trained
from hypothesis import given
from hypothesis import strategies as st
from oracles import distribution, relative_error
from refit_oracle import RefitOracle, logistic_normal_std
from torch import nn
from torch.nn import functional as F

import sigmahat as sh
from sigmahat.core.probabilities import saturated_std
from sigmahat.delta.held_out import gain_for


def fitted(likelihood, **settings):
    model, x, y = problem(likelihood)
    trained(model, x, y, lambda raw, y: -distribution(likelihood, raw).log_prob(y).mean(), 40)
    model, x = model.double(), x.double()
    delta = sh.Delta.fit(model, (x, y), likelihood=likelihood, **{"rank": 99} | settings)
    return delta, model, x, y


def linear(weights):
    layer = nn.Linear(len(weights), 1, bias=False).double()
    layer.weight.data = torch.as_tensor(weights)[None]
    return layer


def size(std, reference):
    return float(std.norm() / reference.norm())


@pytest.mark.parametrize("likelihood", WIDTHS)
def test_it_equals_the_dense_formulas(likelihood, tmp_path):
    (delta, model, x, y), new = fitted(likelihood), 2 * torch.randn(6, 4).double()
    oracle, p = RefitOracle(model, x, y, likelihood), delta.predict(new)
    assert delta.estimator == "refit"
    assert delta.diagnostics.effective_l2 == delta.l2 == pytest.approx(oracle.l2, rel=1e-6)
    assert relative_error(p.epistemic_std, oracle.refit_std(new)) < 1e-3
    if delta.likelihood.classifies:
        logits = delta.predict(new, scale="logit").epistemic_std
        assert relative_error(logits, oracle.refit_std(new, "logit")) < 1e-5
    else:
        assert relative_error(p.epistemic_std, oracle.refit_std(new)) < 1e-5
        assert relative_error(p.aleatoric_std**2, oracle.noise_variance(new)) < 1e-5
    joint = delta.covariance(new).flatten(2).flatten(0, 1)
    torch.testing.assert_close(joint.diagonal().sqrt(), p.epistemic_std.flatten())
    delta.save(tmp_path)
    torch.testing.assert_close(vars(sh.load(tmp_path, model).predict(new)), vars(p))


def test_drawn_weights_have_its_covariance():
    delta, model, x, y = fitted("gaussian")
    draws = torch.cat([each.flatten(1) for each in delta.sample_weights(40_000).values()], 1)
    assert (
        relative_error(draws.T.cov(), RefitOracle(model, x, y, "gaussian").refit_covariance())
        < 0.03
    )


def test_for_least_squares_it_lies_between_the_textbooks_robust_errors():
    x = np.random.default_rng(0).normal(size=(40, 6))
    y = x.sum(1) + x[:, 0] * np.random.default_rng(1).normal(size=40)
    ols = sm.OLS(y, x).fit()
    p = sh.Delta.fit(linear(ols.params), (x, y), likelihood="gaussian").predict(np.eye(6))
    # statsmodels does not centre the corrected gradients, whose mean is nearly zero.
    robust = np.sqrt(2 / 3 * ols.HC2_se**2 + ols.HC3_se**2 / 3)
    assert p.epistemic_std[:, 0].tolist() == pytest.approx(robust, rel=2e-3)
    left_out, hat = ols.get_influence().resid_press, ols.get_influence().hat_matrix_diag
    noise = np.mean(left_out**2 * (0.55 + 0.45 * (1 - hat)))
    assert float(p.aleatoric_std[0] ** 2) == pytest.approx(noise)


@given(st.floats(-5, 0), st.sampled_from([8, 60]))
def test_at_a_ridge_minimum_the_effective_l2_is_the_penalty(exponent, features):
    torch.manual_seed(0)
    l2, x = 10**exponent, torch.randn(30, features).double()
    y = x.sum(1) + torch.randn(30)
    ridge = torch.linalg.solve(x.T @ x / 30 + l2 * torch.eye(features).double(), x.T @ y / 30)
    delta = sh.Delta.fit(linear(ridge), (x, y), likelihood="gaussian", noise=1, l2=123.0)
    assert delta.diagnostics.effective_l2 == pytest.approx(l2, rel=1e-4)
    assert delta.l2 == 123


def test_a_feature_that_training_never_showed_is_doubted():
    x = torch.randn(100, 3).double() * torch.tensor([1, 1, 0])
    y = x.sum(1) + torch.randn(100)
    ridge = torch.linalg.solve(x.T @ x / 100 + 0.001 * torch.eye(3), x.T @ y / 100)
    delta = sh.Delta.fit(linear(ridge), (x, y), likelihood="gaussian")
    seen, _, unseen = delta.predict(torch.eye(3)).score
    assert unseen > 10 * seen


def test_the_noise_that_is_given_changes_the_noise_alone():
    inferred, model, x, y = fitted("gaussian")
    own = (y - model(x).detach()).square().mean(0).sqrt()
    told = sh.Delta.fit(model, (x, y), likelihood="gaussian", noise=7 * own, rank=99).predict(x)
    assert relative_error(told.epistemic_std, inferred.predict(x).epistemic_std) < 1e-5
    torch.testing.assert_close(told.aleatoric_std[0], 7 * own)


def test_a_smaller_rank_stays_near_and_says_how_far():
    delta, _, x, _ = fitted("gaussian")
    exact, p = delta.predict(x).epistemic_std, delta.using(rank=30).predict(x)
    assert 0 < relative_error(p.epistemic_std, exact) < 0.1
    assert ((p.std_lower <= p.epistemic_std) & (p.epistemic_std <= p.std_upper)).all()
    assert p.std_lower.norm() < exact.norm() < p.std_upper.norm()


def test_it_shares_a_fit_without_changing_the_named_estimators():
    both, model, x, y = fitted("categorical", l2=0.05, estimator=["refit", "opg"])
    for estimator in ("refit", "opg"):
        alone = sh.Delta.fit(
            model, (x, y), likelihood="categorical", l2=0.05, rank=99, estimator=estimator
        )
        torch.testing.assert_close(
            vars(both.using(estimator=estimator).predict(x)), vars(alone.predict(x))
        )
    with pytest.raises(ValueError, match="Unknown fitted estimator 'refit'"):
        alone.using(estimator="refit")
    assert torch.equal(both.tune_l2().predict(x).epistemic_std, both.predict(x).epistemic_std)
    assert both.using(l2=10.0).predict(x).score.mean() < both.predict(x).score.mean() / 2


@given(st.floats(-12, 12), st.floats(0.001, 4))
def test_a_probabilitys_spread_is_that_of_a_normal_logit(centre, spread):
    p, odds_std = torch.tensor(centre).double().sigmoid(), torch.tensor(spread).double()
    found = float(saturated_std(p * (1 - p), odds_std))
    assert found == pytest.approx(logistic_normal_std(centre, spread), rel=0.02, abs=1e-4)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_no_method_gives_a_probability_a_sigma_above_a_half(likelihood):
    (_, x, y), new = problem(likelihood, 80), 30 * torch.randn(200, 4)
    settings = {"likelihood": likelihood, "members": 2, "steps": 300, "learning_rate": 0.05}

    def make_model():
        return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, WIDTHS[likelihood]))

    hybrid = sh.Hybrid.fit(make_model, (x[:60], y[:60]), **settings)
    methods = [
        hybrid,
        hybrid.ensemble,
        sh.Ensemble.fit(make_model, (x[:60], y[:60]), resample=True, **settings),
        sh.Delta.fit(hybrid.ensemble.networks[0], (x[:60], y[:60]), likelihood=likelihood),
    ]
    for method in [*methods, *(sh.calibrate(each, (x[60:], y[60:])) for each in methods)]:
        p = method.predict(new)
        assert 0.4 < p.epistemic_std.max() <= p.std_upper.max() <= 0.5
        assert p.total_std.max() <= 0.5 + 1e-7
        label = (p.mean * (1 - p.mean)).maximum(p.epistemic_std**2)
        torch.testing.assert_close(p.total_std**2, label)


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_after_adamw_it_has_a_real_bootstraps_size(likelihood):
    x = torch.randn(1200, 5)
    y = torch.stack([x[:, 0].sin(), x[:, 1] * x[:, 2], x[:, 3]], 1) + 0.5 * torch.randn(1200, 3)
    classifies = likelihood == "categorical"
    y, loss = (y.argmax(1), F.cross_entropy) if classifies else (y.sum(1, keepdim=True), F.mse_loss)

    def train(rows):
        model = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 3 if classifies else 1))
        return trained(model, x[rows], y[rows], loss, 250, 0.01, 50)

    outputs = torch.stack([train(rows)(x[600:]).detach() for rows in torch.randint(300, (12, 300))])
    bootstrap = (outputs.softmax(2) if classifies else outputs).std(0)
    model, data = train(slice(300)), (x[:300], y[:300])
    for validation in (None, (x[300:600], y[300:600])):
        delta = sh.Delta.fit(model, data, likelihood=likelihood, validation=validation)
        assert 0.67 < size(delta.predict(x[600:]).epistemic_std, bootstrap) < 1.5
        assert classifies or 0.92 < sh.quality(delta, (x[600:], y[600:]))["coverage"] < 0.98


def test_a_network_that_interpolates_many_features_keeps_its_error_bars():
    x = torch.randn(1150, 30)
    y = x[:, :2].sum(1, keepdim=True) / 2 + 0.7 * torch.randn(1150, 1)

    def train(rows):
        model = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 1))
        return trained(model, x[rows], y[rows], F.mse_loss, 200)

    bootstrap = torch.stack([train(r)(x[150:]).detach() for r in torch.randint(150, (10, 150))])
    delta = sh.Delta.fit(train(slice(150)), (x[:150], y[:150]), likelihood="gaussian")
    assert sh.quality(delta, (x[:150], y[:150]))["rmse"] < 0.02
    assert 0.67 < size(delta.predict(x[150:]).epistemic_std, bootstrap.std(0)) < 1.5
    assert 0.9 < sh.quality(delta, (x[150:], y[150:]))["coverage"] < 0.99


def test_a_small_output_does_not_shrink_the_error_bars_of_a_large_one():
    x = torch.randn(1050, 3)
    y = (x[:, :2].sin() + 0.2 * torch.randn(1050, 2)) * torch.tensor([1, 0.01])
    model = nn.Sequential(nn.Linear(3, 128), nn.ReLU(), nn.Linear(128, 2))
    trained(model, x[:50], y[:50], F.mse_loss, 1000)
    p = sh.Delta.fit(model, (x[:50], y[:50]), likelihood="gaussian").predict(x[50:])
    assert ((y[50:] - p.mean).abs() < 1.96 * p.total_std).double().mean(0)[0] > 0.88


def test_noisy_steps_on_a_weak_signal_are_not_taken_for_a_penalty():
    x, y = torch.randn(400, 10), torch.randn(400, 1)

    def train(rows):
        return trained(nn.Linear(10, 1), x[rows], y[rows], F.mse_loss, 150, 0.05, 8)

    bootstrap = torch.stack([train(r)(x).detach() for r in torch.randint(400, (12, 400))]).std(0)
    delta = sh.Delta.fit(train(slice(None)), (x, y), likelihood="gaussian")
    assert 0.67 < size(delta.predict(x).epistemic_std, bootstrap) < 1.5


def test_held_out_rows_correct_a_gross_error_and_leave_a_fair_estimate():
    training = torch.randn(4000).square()
    held_out, variances = 3 * torch.randn(4000).square(), torch.full((4000,), 0.8)
    assert gain_for(variances, held_out, training) == pytest.approx(1, abs=0.05)
    assert 1 / 100 < gain_for(100 * variances, held_out, training) < 4 / 100
    assert 100 / 4 < gain_for(variances / 100, held_out, training) < 100
    assert gain_for(variances / 1000, training[:50], training) == pytest.approx(1, abs=0.2)


def test_held_out_rows_set_the_noise_and_are_checked_first():
    _, model, x, y = fitted("gaussian")
    new = torch.randn(500, 4).double()
    held_out = new, model(new).detach() + torch.tensor([3, 5]) * torch.randn(500, 2)
    p = sh.Delta.fit(model, (x, y), likelihood="gaussian", validation=held_out).predict(new)
    z = (held_out[1] - p.mean) / p.total_std
    assert z.square().mean(0).tolist() == pytest.approx([1, 1], abs=1e-3)
    for settings, message in [
        ({"validation": (x, y)}, "validation rows are training rows"),
        ({"validation": (new, new)}, "one target per output"),
        ({"validation": held_out, "estimator": "opg", "noise": 1}, "sets the size of 'refit'"),
    ]:
        with pytest.raises(ValueError, match=message):
            sh.Delta.fit(model, (x, y), likelihood="gaussian", **settings)


@pytest.mark.parametrize("rank", ["auto", 200])
@pytest.mark.parametrize("memory_gb", [0.0005, 0.002])
def test_the_advice_for_a_rank_that_does_not_fit_works(rank, memory_gb):
    model, x, y = mlp(3, 30, 40), torch.randn(200, 30), torch.randint(3, (200,))
    settings = {"likelihood": "categorical", "rank": rank, "memory_gb": memory_gb}
    with warnings.catch_warnings(action="ignore"):  # of wide bounds
        try:
            sh.Delta.fit(model, (x, y), **settings)
        except MemoryError as error:
            advice = dict(re.findall(r"(rank|memory_gb) to (\d[\d.e-]*\d|\d)", str(error)))
        else:
            assert (rank, memory_gb) == ("auto", 0.002)
            return
        assert "memory_gb" in advice
        for name, value in advice.items():
            assert sh.Delta.fit(model, (x, y), **settings | {name: json.loads(value)}).rank
