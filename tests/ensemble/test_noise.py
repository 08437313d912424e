"""A gaussian noise must not come from the residuals that an overfitted network leaves."""

import pytest
import torch
from cases import trained
from torch import nn
from torch.nn import functional as F

import sigmahat as sh

OVERFIT = {"likelihood": "gaussian", "l2": 1e-4, "steps": 500, "learning_rate": 0.02}


def make_model():
    return nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1))


def ordinary(data, count):
    return [trained(make_model(), *data, F.mse_loss) for _ in range(count)]


FITS = {
    "deep": lambda data: sh.Ensemble.fit(make_model, data, **OVERFIT),
    "bootstrap": lambda data: sh.Ensemble.fit(
        make_model, data, members=10, resample=True, **OVERFIT
    ),
    "hybrid": lambda data: sh.Hybrid.fit(make_model, data, members=3, **OVERFIT),
    "wrapped": lambda data: sh.Ensemble.wrap(ordinary(data, 3), likelihood="gaussian", data=data),
    "delta": lambda data: sh.Delta.fit(*ordinary(data, 1), data, likelihood="gaussian"),
    "opg": lambda data: sh.Delta.fit(
        *ordinary(data, 1), data, likelihood="gaussian", estimator="opg"
    ),
}


@pytest.fixture
def table():
    """A noise of 0.7."""
    x = torch.randn(2150, 10)
    y = x[:, :2].sum(1, keepdim=True) / 2 + 0.7 * torch.randn(2150, 1)
    return (x[:150], y[:150]), (x[150:], y[150:])


@pytest.mark.parametrize("name", FITS)
def test_an_overfitted_network_does_not_hide_the_noise(name, table):
    training, test = table
    fit = FITS[name](training)
    assert sh.quality(fit, training)["rmse"] < 0.4
    assert 0.5 < fit.predict(test[0]).aleatoric_std.mean() < 1.1
    assert sh.quality(fit, test)["coverage"] > 0.9


def test_out_of_bag_errors_are_the_noise_and_the_spread(table):
    (x, y), _ = table
    fit = sh.Ensemble.fit(make_model, (x, y), members=3, resample=True, **OVERFIT | {"steps": 30})
    errors = torch.stack([(y - network(x))[:, 0].detach().double() for network in fit.networks])
    for row, member in zip(errors, fit.members, strict=True):
        row[member.rows(150)] = torch.nan
    errors = errors[:, ~errors.isnan().all(0)]
    counts, means = errors.isfinite().sum(0), errors.nanmean(0)
    spread = (errors - means).square().nansum() / (counts - 1).sum()
    expected = fit.likelihood.noise[0] ** 2 + spread * (1 + 1 / counts)
    assert float((means.square() / expected).mean()) == pytest.approx(1, abs=1e-4)


def test_held_out_rows_set_the_noise_of_wrapped_networks(table):
    training, (x, y) = table
    wrapped = sh.Ensemble.wrap(ordinary(training, 2), likelihood="gaussian", validation=(x, y))
    hybrid, p = (
        sh.Hybrid.from_ensemble(wrapped, training, validation=(x, 3 * y)),
        wrapped.predict(x),
    )
    assert hybrid.predict(x).total_std.mean() > 2 * p.total_std.mean()
    assert float(((y - p.mean) / p.total_std).square().mean()) == pytest.approx(1, abs=1e-3)


def test_with_no_settings_lambda_is_chosen_and_the_noise_is_the_noise(table):
    training, test = table
    hybrid = sh.Hybrid.fit(make_model, training, likelihood="gaussian")
    assert hybrid.ensemble.recipe.l2 > 1e-3
    for fit in (hybrid, hybrid.ensemble):
        assert 0.6 < fit.predict(test[0]).aleatoric_std.mean() < 0.85
        assert 0.92 < sh.quality(fit, test)["coverage"] < 0.98
