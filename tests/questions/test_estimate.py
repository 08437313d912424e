import pytest
import statsmodels.api as sm
import torch
from cases import ARCHITECTURES, Wired, problem
from oracles import Oracle
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

import sigmahat as sh

ESTIMATORS = ["refit", "opg", "hessian", "sandwich", "ggn", "jackknife"]
OTHERS = ["bootstrap", "ensemble", "hybrid", "calibrated refit", "calibrated hybrid"]
CLOSE = {"rtol": 2e-3, "atol": 1e-6, "check_dtype": False}


def mixed(a, b):
    return torch.stack(
        [(a - b)[:, 0].mean(), a[:, 0].sum() / (2 + b[:, -1].square().sum()), a[2, 0]]
    )


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("function", [mixed, lambda a, b: a * b[:, :1], lambda a, b: a - b.flip(0)])
@pytest.mark.parametrize("likelihood", ["categorical", "heteroscedastic"])
def test_delta_agrees_with_its_joint_covariance(fitted, estimator, function, likelihood):
    delta, x = fitted(estimator, likelihood), torch.randn(10, 4)
    means, joint = delta.predict(x).mean.double(), delta.covariance(x).double()
    slopes = torch.autograd.functional.jacobian(lambda m: function(*m.chunk(2)), means)
    expected = torch.einsum("...ij,ijkl,...kl->...", slopes, joint, slopes).sqrt()
    found = delta.estimate(function, *x.chunk(2))
    assert_close(found.value, function(*means.chunk(2)), **CLOSE)
    assert_close(found.std, expected, **CLOSE)


@pytest.mark.parametrize("method", OTHERS)
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_the_means_themselves_get_the_error_bars_of_predict(fitted, method, likelihood):
    predictor, x = fitted(method, likelihood), torch.randn(5, 4)
    p = predictor.predict(x)
    assert_close(predictor.estimate(lambda m: m, x), (p.mean, p.epistemic_std), **CLOSE)
    assert predictor.estimate(lambda a, b: (a - b).sum(), x, x).std < 1e-6


def test_a_bootstrap_takes_any_function_of_each_member(fitted, monkeypatch):
    monkeypatch.setattr("sigmahat.ensemble.variation._ROOM", 1)
    boot, x = fitted("bootstrap", "categorical"), torch.randn(21, 4)
    medians = torch.stack([network(x).softmax(1)[:, 1].median() for network in boot.networks])
    found = boot.estimate(lambda m: m[:, 1].median().item(), x)
    assert_close(found.std, medians.detach().std(), **CLOSE)


@pytest.mark.parametrize(("estimator", "errors"), [("ggn", "nonrobust"), ("jackknife", "HC0")])
def test_a_marginal_effect_and_a_risk_ratio_match_statsmodels(estimator, errors):
    x = torch.randn(300, 2).double()
    x[:, 0] = x[:, 0] > 0
    y = torch.bernoulli((x[:, 0] - x[:, 1]).sigmoid())
    logit = sm.Logit(y.numpy(), sm.add_constant(x.numpy(), prepend=False))
    theirs, model = logit.fit(disp=0, cov_type=errors), nn.Linear(2, 1).double()
    nn.utils.vector_to_parameters(torch.tensor(theirs.params), model.parameters())
    delta = sh.Delta.fit(model, (x, y), likelihood="bernoulli", estimator=estimator, l2=1e-9)
    treated, untreated = (x.index_fill(1, torch.tensor(0), value) for value in (1, 0))

    effect, found = theirs.get_margeff(dummy=True), delta.estimate(torch.sub, treated, untreated)
    assert found.value.mean() == pytest.approx(effect.margeff[0])
    found = delta.estimate(lambda a, b: (a - b).mean(), treated, untreated)
    assert found.std == pytest.approx(effect.margeff_se[0], rel=1e-5)

    def ratio(w):
        a, b = ((each @ w[:2] + w[2]).sigmoid().mean() for each in (treated, untreated))
        return a / b

    gradient = torch.func.grad(ratio)(torch.tensor(theirs.params)).numpy()
    found = delta.estimate(lambda a, b: a.mean() / b.mean(), treated, untreated)
    assert found.std**2 == pytest.approx(gradient @ theirs.cov_params() @ gradient, rel=1e-5)


def test_many_rows_fit_in_a_megabyte_and_match_least_squares():
    x, y, model = torch.randn(50, 3), torch.randn(50), nn.Linear(3, 1, bias=False)
    settings = {"likelihood": "gaussian", "noise": 0.5, "estimator": "ggn", "l2": 1e-9}
    delta = sh.Delta.fit(model, (x, y), memory_gb=0.008, **settings)
    covariance, (a, b) = 0.25 * (x.T @ x).inverse(), 1 + torch.randn(2, 30_000, 3)
    expected = (a.mean(0) @ covariance @ a.mean(0)).sqrt()
    assert_close(delta.estimate(torch.mean, a).std, expected, **CLOSE)
    expected = ((a - b) @ covariance * (a - b)).sum(1, keepdim=True).sqrt()
    assert_close(delta.estimate(torch.sub, a, b).std, expected, **CLOSE)


@pytest.mark.parametrize("name", ["view", "gru", "dict inputs"])
def test_other_architectures_match_the_oracle(name):
    make, inputs, _ = ARCHITECTURES[name]
    model, x, y, new = make(), inputs(12), torch.randint(3, (12,)), inputs(4)
    oracle = Oracle(model, x, y, "categorical", 0.05)
    delta = sh.Delta.fit(model, (x, y), likelihood="categorical", estimator="opg", l2=0.05)
    expected = (oracle.sensitivity(new).mean(0) @ oracle.root("opg", None)).norm(dim=1)
    assert_close(delta.estimate(lambda m: m.mean(0), new).std, expected, **CLOSE)


@pytest.mark.parametrize("method", ["refit", "bootstrap"])
def test_loaders_give_what_tensors_do(fitted, method, monkeypatch):
    monkeypatch.setattr("sigmahat.core.rereading._KEPT_BYTES", 0)
    predictor, (a, b) = fitted(method, "categorical"), torch.randn(2, 20, 4)
    expected = [predictor.estimate(function, a, b) for function in (mixed, torch.sub)]
    monkeypatch.setattr("sigmahat.core.reading.PIECE_BYTES", 7 * 16)
    loader = DataLoader(a, batch_size=3, shuffle=True)
    found = [predictor.estimate(function, loader, b) for function in (mixed, torch.sub)]
    assert_close(found, expected, **CLOSE)


def test_tokens_that_are_padded_by_batch():
    def make():
        return Wired(lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(2, 4), b=nn.Linear(4, 3))

    class Batched(Dataset):
        parts = (torch.randn(2, 4, 2), torch.randn(3, 5, 2))

        def __len__(self):
            return 2

        def __getitem__(self, number):
            return self.parts[number]

    data, loader = (torch.randn(9, 5, 2), torch.randint(3, (9, 5))), DataLoader(Batched(), None)
    delta = sh.Delta.fit(make(), data, likelihood="categorical")
    for predictor in (delta, sh.Ensemble.wrap([make(), make()], likelihood="categorical")):
        p, one = predictor.predict(loader), predictor.estimate(lambda m: m[1, 3, 2], loader)
        assert_close(one, (p.mean[1, 3, 2], p.epistemic_std[1, 3, 2]), **CLOSE)
        each = predictor.estimate(lambda m: m[:, :, 0], loader)
        assert_close(each.std, p.epistemic_std[:, :, 0], **CLOSE)


def test_a_loader_that_changes_is_refused(fitted, monkeypatch):
    class Noisy(torch.utils.data.IterableDataset):
        count = 0

        def __iter__(self):
            self.count += 1
            return iter(torch.ones(20, 4) * self.count)

    monkeypatch.setattr("sigmahat.core.rereading._KEPT_BYTES", 0)
    monkeypatch.setattr("sigmahat.core.reading.PIECE_BYTES", 7 * 16)
    with pytest.raises(ValueError, match="change from one reading to the next"):
        fitted("ggn", "categorical").estimate(torch.mean, DataLoader(Noisy(), 4))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m: (m > 0.5).double().mean(), ValueError, "needs the function's derivative"),
        (lambda m: m.numpy().mean(), ValueError, "needs the function's derivative"),
        (lambda m: (-m).log(), ValueError, "gives NaN"),
        (lambda m: (m - m.detach()).sqrt(), ValueError, "derivative is NaN or infinite"),
        (lambda m: (m.min(), m.max()), TypeError, "torch.stack"),
        (torch.ones(3, 4), TypeError, "a function and then inputs"),
    ],
)
def test_refusals(fitted, function, error, message):
    with pytest.raises(error, match=message):
        fitted("ggn", "categorical").estimate(function, torch.randn(3, 4))


def test_it_works_after_loading_and_in_inference_mode(tmp_path):
    model, x, y = problem("categorical")
    delta = sh.Delta.fit(model, (x, y), likelihood="categorical")
    delta.save(tmp_path)
    with torch.inference_mode():
        found = sh.load(tmp_path, model).estimate(mixed, x.clone(), -x)
        chosen = sh.load(tmp_path, model).next_rows(x.clone(), 3)
    assert_close(found, delta.estimate(mixed, x, -x), **CLOSE)
    assert chosen.equal(delta.next_rows(x, 3))
