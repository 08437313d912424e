"""Weighted and grouped rows, against dense matrices and statsmodels' robust errors."""

from functools import partial

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from cases import problem
from oracles import LossOracle, relative_error
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import sigmahat as sh

EXACT = {"l2": 0.05, "rank": 999, "likelihood": "categorical"}


def linear(coefficients):
    model = nn.Linear(len(coefficients) - 1, 1).double()
    model.bias.data, model.weight.data = (
        torch.tensor(each) for each in (coefficients[:1], coefficients[None, 1:])
    )
    return model


def size(predictor, x, truth):
    return float(predictor.predict(x).epistemic_std.norm() / np.linalg.norm(truth))


@pytest.mark.parametrize("group_count", [None, 9])
def test_every_estimator_equals_its_dense_matrices(group_count):
    model, x, y = problem(count=30)
    own, by_class = torch.rand(30).double(), torch.tensor([1.0, 5, 0.2])
    groups = group_count and torch.randint(group_count, (30,)) * 10
    w = own * by_class[y] / (own * by_class[y]).mean()

    def oracle(weights):
        def loss(raw, label, n):
            return weights[n] * F.cross_entropy(raw, label)

        return LossOracle(model, x, y, loss, partial(F.softmax, dim=1), 0.05, groups)

    names = ["ggn", "hessian", "jackknife", "sandwich", "opg"]
    given = {"sample_weight": 7 * own, "class_weight": by_class, "groups": groups}
    fitted, dense = sh.Delta.fit(model, (x, y), estimator=names, **given, **EXACT), oracle(w)
    expected = {name: dense.std(x[:3], name) for name in names[:3]}
    expected["opg"] = oracle(w.sqrt()).std(x[:3], "opg")
    rows = dense.sensitivity(x[:3]) @ dense.covariance("hessian") * 30
    between = dense.matrix("scatter") + 0.05 * dense.identity
    expected["sandwich"] = ((rows @ between * rows).sum(-1) / 30).sqrt()
    for name, std in expected.items():
        assert relative_error(fitted.using(estimator=name).predict(x[:3]).epistemic_std, std) < 1e-4


@pytest.mark.parametrize("estimator", ["refit", "ggn"])
def test_what_says_the_same_gives_the_same(estimator):
    model, x, y = problem()

    def stds(data, **given):
        fitted = sh.Delta.fit(model, data, estimator=estimator, **EXACT, **given)
        return fitted.predict(x).epistemic_std

    same = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-6)
    same(stds((x, y), sample_weight=torch.arange(60) < 40), stds((x[:40], y[:40])))
    same(stds((x, y), groups=[f"row {n}" for n in range(60)]), stds((x, y)))
    balanced, w = stds((x, y), class_weight="balanced"), 1 / y.bincount()[y]
    same(stds((x, y), sample_weight=w), balanced)
    same(stds(DataLoader(TensorDataset(x, y), 8, sampler=WeightedRandomSampler(w, 60))), balanced)


@pytest.fixture(scope="module")
def clustered():
    random, groups = np.random.default_rng(0), np.repeat(np.arange(40), np.arange(40) % 10 + 10)
    groups = random.permutation(groups)
    x = random.normal(size=(40, 2))[groups] + 0.1 * random.normal(size=(len(groups), 2))
    y = x.sum(1) + random.normal(size=40)[groups] + 0.3 * random.normal(size=len(groups))
    settings = {"groups": groups, "use_correction": False}
    robust = sm.OLS(y, sm.add_constant(x)).fit(cov_type="cluster", cov_kwds=settings)
    return x, y, groups, robust


def test_the_delta_method_has_cluster_robust_errors(clustered):
    x, y, groups, robust = clustered
    settings = {"likelihood": "gaussian", "l2": 1e-9, "estimator": ["jackknife", "refit"]}
    fitted = sh.Delta.fit(linear(robust.params), (x, y), groups=groups, **settings)
    truth = robust.get_prediction().se_mean
    assert relative_error(fitted.predict(x).epistemic_std[:, 0], torch.tensor(truth)) < 1e-5
    assert size(fitted.using(estimator="refit"), x, truth) == pytest.approx(1.05, abs=0.08)


def test_the_bootstrap_resamples_whole_groups(clustered, tmp_path):
    x, y, groups, robust = clustered
    make, recipe = partial(nn.Linear, 2, 1), {"l2": 0, "steps": 200, "learning_rate": 0.05}
    given = {"likelihood": "gaussian", "resample": True, "groups": groups}
    sh.Ensemble.fit(make, (x, y), members=30, **given, **recipe).save(tmp_path)
    boot = sh.load(tmp_path, make).add_members(make, (x, y), 30)
    for part in (boot[:30], boot[30:]):
        assert size(part, x, robust.get_prediction().se_mean) == pytest.approx(1, abs=0.25)
    times = boot.members[0].rows(len(y), groups).bincount(minlength=len(y)).numpy()
    assert all(len(set(times[groups == each])) == 1 for each in range(40))


def test_held_out_folds_keep_groups_whole():
    """A network can learn each group's effect, which says nothing about a new group."""
    groups = torch.arange(200) // 10
    x, y = torch.eye(20)[groups], torch.randn(20)[groups] + 0.1 * torch.randn(200)
    settings = {"likelihood": "gaussian", "members": 2, "steps": 200, "learning_rate": 0.05}
    fitted = sh.Ensemble.fit(partial(nn.Linear, 20, 1), (x, y), groups=groups, **settings)
    assert fitted.likelihood.noise[0] == pytest.approx(float(y.std()), rel=0.3)


def test_class_weights_give_the_size_of_a_real_bootstrap():
    random = np.random.default_rng(0)
    x = random.normal(size=(1000, 2))
    y = 1.0 * (random.random(1000) < 1 / (1 + np.exp(3 - 1.5 * x[:, 0])))
    w, design = np.where(y, 1 / y.mean(), 1 / (1 - y.mean())), sm.add_constant(x)

    def fit(rows):
        return sm.GLM(y[rows], design[rows], sm.families.Binomial(), var_weights=w[rows]).fit()

    truth = np.std([fit(random.integers(1000, size=1000)).predict(design) for _ in range(60)], 0)
    whole, given = fit(slice(None)), {"likelihood": "bernoulli", "class_weight": "balanced"}
    assert 0.8 < size(sh.Delta.fit(linear(whole.params), (x, y), **given), x, truth) < 1.25
    recipe = {"members": 30, "resample": True, "steps": 300, "learning_rate": 0.05}
    boot = sh.Ensemble.fit(partial(nn.Linear, 2, 1), (x, y), **given, **recipe)
    assert 0.75 < size(boot, x, truth) < 1.33
    assert np.abs(boot.predict(x).mean[:, 0].numpy() - whole.predict(design)).mean() < 0.02


def test_a_poisson_regression_has_the_errors_of_a_glm():
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 2))
    y = random.poisson(np.exp(1 + 0.5 * x[:, 0]))
    glm = sm.GLM(y, sm.add_constant(x), sm.families.Poisson()).fit()
    settings = {"likelihood": "poisson", "l2": 1e-9, "estimator": ["ggn", "refit"]}
    fitted = sh.Delta.fit(linear(glm.params), (x, y), **settings)
    p, truth = fitted.predict(x), glm.get_prediction().se_mean
    assert relative_error(p.epistemic_std[:, 0], torch.tensor(truth)) < 1e-5
    torch.testing.assert_close(p.aleatoric_std.square(), p.mean)
    assert size(fitted.using(estimator="refit"), x, truth) == pytest.approx(1, abs=0.2)
    rates = nn.Sequential(linear(np.array([y.mean(), 0.1, 0])))
    with pytest.raises(ValueError, match="needs log rates"):
        sh.Delta.fit(rates, (x, y), likelihood="poisson")
