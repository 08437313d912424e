"""Models whose outputs don't mean what the likelihood takes them to mean."""

from functools import partial

import pytest
import torch
from cases import Wired, mlp, problem
from oracles import relative_error
from torch import nn

import sigmahat as sh

SQUASHED = {
    "softmax": ("categorical", lambda: nn.Sequential(mlp(), nn.Softmax(1))),
    "sigmoid": ("bernoulli", lambda: nn.Sequential(mlp(1), nn.Sigmoid())),
    "sigmoid for classes": ("categorical", lambda: nn.Sequential(mlp(), nn.Sigmoid())),
    "by hand": ("bernoulli", lambda: Wired(lambda m, x: 1 / (1 + (-m.a(x)).exp()), a=mlp(1))),
    "clamped": (
        "categorical",
        lambda: Wired(lambda m, x: m.a(x).log_softmax(1).exp().clamp(1e-6), a=mlp()),
    ),
}
RAW = {
    "softplus": lambda std: (std**2).expm1().log(),
    "variance": torch.square,
    "log_variance": lambda std: 2 * std.log(),
    "std": lambda std: std,
    "log_std": torch.log,
}


@pytest.mark.parametrize("name", SQUASHED)
def test_probabilities_are_not_taken_for_logits(name):
    likelihood, make = SQUASHED[name]
    _, x, y = problem(likelihood)
    for attempt in (
        partial(sh.Delta.fit, make(), (x, y)),
        partial(sh.Ensemble.fit, make, (x, y), steps=10**9),
        lambda likelihood: sh.Ensemble.wrap([make(), make()], likelihood=likelihood).predict(x),
    ):
        with pytest.raises(ValueError, match="returns probabilities"):
            attempt(likelihood=likelihood)


def test_log_probabilities_and_small_logits_are_logits():
    model, x, y = problem()
    logged = sh.Delta.fit(nn.Sequential(model, nn.LogSoftmax(1)), (x, y), likelihood="categorical")
    torch.testing.assert_close(logged.predict(x).mean, model(x).softmax(1).detach())
    weak = nn.Linear(4, 1)
    weak.weight.data, weak.bias.data = weak.weight.data / 50, torch.tensor([0.5])
    p = sh.Delta.fit(weak, (x, y > 0), likelihood="bernoulli").predict(x)
    torch.testing.assert_close(p.mean, weak(x).sigmoid().detach())


def with_head(head, noise):
    x, model = torch.randn(2000, 1).double(), nn.Linear(1, 2).double()
    model.weight.data = torch.tensor([[10.0], [0]]).double()
    model.bias.data = torch.stack([torch.tensor(0.0), RAW[head](torch.tensor(noise))]).double()
    return model, x, 10 * x + noise * torch.randn(2000, 1)


@pytest.mark.parametrize("head", RAW)
def test_a_variance_head_can_be_named(head, tmp_path):
    model, x, y = with_head(head, 3.0)
    settings = {"likelihood": "heteroscedastic", "variance": head}
    delta = sh.Delta.fit(model, (x, y), estimator=["ggn", "refit"], l2=1e-9, **settings)
    delta.save(tmp_path)
    delta = sh.load(tmp_path, model)
    assert float(delta.predict(x).aleatoric_std.mean()) == pytest.approx(3, rel=1e-5)
    assert 0.94 < sh.quality(delta.using(estimator="refit"), (x, y))["coverage"] < 0.96
    # The variance of an estimated variance is 2σ⁴/N, whatever function of it the head gives.
    raw = delta.sample_weights(20_000)["bias"]
    variances = delta.likelihood.noise_variance(raw)
    assert float(variances.std()) == pytest.approx(9 * (2 / 2000) ** 0.5, rel=0.03)
    wrapped = sh.Ensemble.wrap([model], **settings).predict(x)
    assert relative_error(wrapped.aleatoric_std, torch.full_like(x, 3)) < 1e-5


@pytest.mark.parametrize(
    ("head", "noise"),
    [
        ("variance", 0.1),
        ("log_variance", 5.0),
        ("log_variance", 2.0),
        ("std", 4.0),
        ("log_std", 0.1),
    ],
)
def test_a_variance_head_that_does_not_fit_is_refused_with_its_name(head, noise):
    model, x, y = with_head(head, noise)
    for fit in (partial(sh.Delta.fit, model), partial(sh.Ensemble.wrap, [model])):
        with pytest.raises(ValueError, match=f"They fit as .*variance='{head}'"):
            fit(data=(x, y), likelihood="heteroscedastic")


def test_an_ensemble_trains_a_named_head():
    _, x, y = with_head("log_variance", 0.3)
    settings = {"likelihood": "heteroscedastic", "steps": 1000, "learning_rate": 0.05, "members": 2}
    fit = sh.Ensemble.fit(lambda: nn.Linear(1, 2), (x, y / 10), variance="log_std", **settings)
    assert float(fit.networks[0](x.float())[:, 1].exp().mean().detach()) == pytest.approx(
        0.03, rel=0.2
    )


def test_means_and_variances_side_by_side_are_refused():
    x, flat = torch.randn(100, 2), nn.Linear(2, 4)
    flat.weight.data = torch.tensor([[1.0, 0], [0, 0], [0, 1], [0, 0]])
    flat.bias.data.zero_()
    for model, y, message in [
        (nn.Sequential(nn.Linear(2, 6), nn.Unflatten(1, (3, 2))), torch.randn(100, 3), "movedim"),
        (nn.Sequential(flat, nn.Unflatten(1, (2, 2))), x + 0.3 * torch.randn(100, 2), "alternate"),
        (flat, x + 0.3 * torch.randn(100, 2), "alternate"),
    ]:
        with pytest.raises(ValueError, match=message):
            sh.Delta.fit(model, (x, y), likelihood="heteroscedastic")


def test_targets_in_other_units_than_the_models_are_refused():
    model, x, y = problem("gaussian")
    with pytest.raises(ValueError, match="in the units that it was trained on"):
        sh.Delta.fit(model, (x, 170 + 10 * y), likelihood="gaussian")


@pytest.mark.parametrize(
    ("likelihood", "centre", "spread", "steps"),
    [
        ("gaussian", 2e5, 5e4, 10**9),
        ("gaussian", 0, 1e5, 10**9),
        ("gaussian", 0, 1e-7, 200),
        ("heteroscedastic", 100, 1, 200),
        ("heteroscedastic", 0, 100, 200),
    ],
)
def test_targets_that_training_does_not_reach_are_refused(likelihood, centre, spread, steps):
    x, make = torch.randn(100, 4), partial(mlp, 1 if likelihood == "gaussian" else 2)
    with pytest.raises(ValueError, match=r"Train on \(y - y.mean"):
        sh.Ensemble.fit(make, (x, centre + spread * x[:, 0]), likelihood=likelihood, steps=steps)


def test_a_model_that_scales_its_own_outputs_trains_on_large_targets():
    x = torch.randn(200, 4)
    y = 2e5 + 5e4 * (x[:, :1] + 0.3 * torch.randn(200, 1))

    def make_model():
        return Wired(lambda m, x: 2e5 + 5e4 * m.a(x), a=nn.Linear(4, 1))

    fit = sh.Ensemble.fit(make_model, (x, y), likelihood="gaussian", steps=300, learning_rate=0.05)
    assert fit.likelihood.noise[0] == pytest.approx(0.3 * 5e4, rel=0.15)
