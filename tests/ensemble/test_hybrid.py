import pytest
import statsmodels.api as sm
import torch
from cases import WIDTHS, mlp, problem
from oracles import Oracle, relative_error
from sklearn.datasets import load_digits
from torch import nn

import sigmahat as sh


@pytest.mark.parametrize("likelihood", WIDTHS)
def test_sigma_is_the_corrected_jackknife_plus_the_seeds_variance(likelihood, tmp_path):
    def make_model():
        return mlp(WIDTHS[likelihood])

    (_, x, y), new = problem(likelihood), torch.randn(9, 4)
    fit = sh.Hybrid.fit(
        make_model, (x, y), likelihood=likelihood, members=3, l2=0.05, steps=200, rank=99
    )
    oracles = [Oracle(network, x, y, likelihood, 0.05) for network in fit.ensemble.networks]

    def parts(inputs):
        pairs = zip(oracles, fit.leverages, strict=True)
        jackknife = sum(each.std(inputs, "jackknife") ** 2 / (1 - h) for each, h in pairs) / 3
        means = [fit.ensemble[i : i + 1].predict(inputs).mean.double() for i in range(3)]
        return jackknife, torch.stack(means).var(0)

    (jackknife, seed), (on_train, seed_on_train) = parts(new), parts(x)
    expected = jackknife + (seed + jackknife * seed_on_train.sum() / on_train.sum()) / 2
    p = fit.predict(new)
    assert relative_error(p.epistemic_std, expected.sqrt()) < 1e-3
    fit.save(tmp_path)
    torch.testing.assert_close(vars(sh.load(tmp_path, make_model).predict(new)), vars(p))


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
def test_leverage_is_the_hat_matrixs(likelihood):
    x = torch.randn(60, 6).double()
    y = x[:, 0] + torch.randn(60).double()
    y, family = (
        (y, sm.families.Gaussian())
        if likelihood == "gaussian"
        else ((y > 0).double(), sm.families.Binomial())
    )
    textbook = sm.GLM(y.numpy(), x.numpy(), family).fit()
    layers = [nn.Linear(6, 1, bias=False).double() for _ in range(2)]
    for i, layer in enumerate(layers):
        layer.weight.data = torch.tensor(textbook.params)[None] + i * 1e-12
    wrapped = sh.Ensemble.wrap(layers, likelihood=likelihood, data=(x, y))
    fit = sh.Hybrid.from_ensemble(wrapped, (x, y), l2=1e-10)
    hat = textbook.get_influence(observed=False).hat_matrix_diag
    weights = hat * textbook.resid_pearson**2
    assert fit.leverages[0] == pytest.approx(weights @ hat / weights.sum(), rel=1e-5)


def test_five_networks_have_the_bootstraps_size_where_the_jackknife_does_not():
    x, y = load_digits(return_X_y=True)
    data, new = (x[:1200:2] / 16, y[:1200:2]), x[1:1200:2] / 16
    recipe = {"likelihood": "categorical", "l2": 0.003, "steps": 600, "learning_rate": 0.02}
    boot = sh.Ensemble.fit(
        lambda: mlp(10, 64, 12), data, members=40, resample=True, seed=1, **recipe
    )
    hybrid, reference = sh.Hybrid.fit(lambda: mlp(10, 64, 12), data, **recipe), boot.predict(new)
    fit, alone = (sh.compare(reference, p.predict(new)) for p in (hybrid, hybrid.jackknives[0]))
    assert 0.85 < fit.slope < 1.15 < alone.slope
    assert fit.r2 > alone.r2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"members": 1}, "two or more"),
        ({"resample": True}, "all the rows"),
        ({"fgsm": True}, "plain loss"),
    ],
)
def test_unusable_settings_are_refused_before_training(settings, message):
    with pytest.raises(ValueError, match=message):
        sh.Hybrid.fit(mlp, problem()[1:], likelihood="categorical", steps=10**9, **settings)


def test_boolean_labels_are_as_good_as_numbers():
    x, found = torch.randn(40, 4), []
    for y in (x[:, 0] > 0, (x[:, 0] > 0).float()):
        fit = sh.Hybrid.fit(lambda: mlp(1), (x, y), likelihood="bernoulli", members=2, steps=50)
        found.append(sh.quality(sh.calibrate(fit, (x, y)), (x, y)))
    assert found[0] == found[1]
