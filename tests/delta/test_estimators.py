import pytest
import statsmodels.api as sm
import torch
from cases import WIDTHS, mlp, problem, targets
from hypothesis import given
from hypothesis import strategies as st
from oracles import Oracle, relative_error
from refit_oracle import RefitOracle
from torch import nn

import sigmahat as sh
from sigmahat.delta.covariance import Covariance

ESTIMATORS = ["opg", "hessian", "sandwich", "ggn", "jackknife"]


@pytest.mark.parametrize("likelihood", WIDTHS)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_matches_the_oracle_in_full_and_truncated(estimator, likelihood):
    model, x, y = problem(likelihood)
    new, oracle = torch.randn(9, 4), Oracle(model, x, y, likelihood, 0.05)
    settings = {"likelihood": likelihood, "l2": 0.05, "estimator": estimator}
    exact = oracle.std(new, estimator)

    full = sh.Delta.fit(model, (x, y), rank=10_000, **settings).predict(new)
    assert relative_error(full.epistemic_std, exact) < 1e-5
    assert torch.equal(full.std_lower, full.std_upper)

    truncated = sh.Delta.fit(model, (x, y), rank=8, **settings)
    prediction = truncated.predict(new)
    assert relative_error(prediction.epistemic_std, oracle.std(new, estimator, rank=8)) < 1e-5
    assert (prediction.std_lower < exact).all()
    assert (exact < prediction.std_upper).all()
    inverted = {"sandwich": "hessian", "jackknife": "ggn"}.get(estimator, estimator)
    assert relative_error(truncated.eigenvalues, oracle.approximation(inverted)[0][:8]) < 1e-5


@given(
    seed=st.integers(0, 999),
    count=st.integers(2, 40),
    rank=st.integers(1, 60),
    l2=st.floats(1e-4, 1),
    estimator=st.sampled_from(ESTIMATORS),
)
def test_bounds_hold_for_any_rank(seed, count, rank, l2, estimator):
    torch.manual_seed(seed)
    model, x, y = problem(count=count)
    model, new = model.double(), torch.randn(4, 4)
    settings = {"likelihood": "categorical", "l2": l2, "rank": rank, "estimator": estimator}
    p = sh.Delta.fit(model, (x, y), **settings).predict(new)
    for std in (p.epistemic_std, Oracle(model, x, y, "categorical", l2).std(new, estimator)):
        assert (p.std_lower <= std * (1 + 1e-7)).all()
        assert (std <= p.std_upper * (1 + 1e-7)).all()


def test_bounds_are_the_papers():
    model, x, y = problem()
    oracle = Oracle(model, x, y, "categorical", 0.01)
    values, vectors = oracle.approximation("opg")
    squares = (oracle.sensitivity(x) @ vectors).square()
    head, rest = (squares[..., :5] / values[:5]).sum(-1), squares[..., 5:].sum(-1)
    lower, upper = (((head + rest / bound) / 60).sqrt() for bound in (values[4], 0.01))
    p = sh.Delta.fit(
        model, (x, y), likelihood="categorical", l2=0.01, estimator="opg", rank=5
    ).predict(x)
    assert relative_error(p.std_lower, lower) < 1e-5
    assert relative_error(p.std_upper, upper) < 1e-5
    assert relative_error(p.error, (upper - lower) / 2) < 1e-5


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
@pytest.mark.parametrize(
    ("estimator", "kind"), [("hessian", None), ("ggn", None), ("jackknife", "HC0")]
)
def test_textbook_standard_errors(likelihood, estimator, kind):
    x = torch.randn(300, 3, dtype=torch.float64)
    signal = x @ torch.tensor([1.0, -0.5, 0.2]).double()
    design = sm.add_constant(x.numpy(), prepend=False)
    if likelihood == "bernoulli":
        y = torch.bernoulli(signal.sigmoid())
        fit = sm.Logit(y.numpy(), design).fit(disp=False, cov_type=kind or "nonrobust")
        noise = None
    else:
        y = signal + torch.randn(300) * (1 + x[:, 0].abs())
        fit = sm.OLS(y.numpy(), design).fit(cov_type=kind or "nonrobust")
        noise = fit.scale**0.5
    model = nn.Linear(3, 1).double()
    model.weight.data = torch.tensor(fit.params[None, :3])
    model.bias.data = torch.tensor(fit.params[3:])
    delta = sh.Delta.fit(
        model, (x, y), likelihood=likelihood, l2=1e-10, estimator=estimator, noise=noise
    )
    expected = torch.tensor((design @ fit.cov_params() * design).sum(1) ** 0.5)
    assert relative_error(delta.predict(x, scale="logit").epistemic_std[:, 0], expected) < 1e-7


@pytest.mark.parametrize("likelihood", WIDTHS)
def test_variances_add_up(likelihood):
    model, x, y = problem(likelihood)
    p = sh.Delta.fit(model, (x, y), likelihood=likelihood, l2=0.1, estimator="opg").predict(x)
    raw = model(x).detach()
    noise = {
        "categorical": lambda: raw.softmax(1) * (1 - raw.softmax(1)),
        "bernoulli": lambda: raw.sigmoid() * (1 - raw.sigmoid()),
        "gaussian": lambda: RefitOracle(model, x, y, likelihood).noise_variance(x).float(),
        "heteroscedastic": lambda: raw[:, 2:].exp().log1p() + 1e-6,
    }[likelihood]()
    torch.testing.assert_close(p.aleatoric_std**2, noise)
    torch.testing.assert_close(p.total_std**2, p.epistemic_std**2 + noise)


def test_reports_its_own_validity():
    model, x, y = problem()
    oracle = Oracle(model, x, y, "categorical", 0.01)
    fit = sh.Delta.fit(
        model, (x, y), likelihood="categorical", l2=0.01, rank=5, estimator=["hessian", "opg"]
    )
    report, values = fit.diagnostics, torch.linalg.eigvalsh(oracle.matrix("hessian")) + 0.01
    assert (report.cost, report.gradient_norm) == pytest.approx(oracle.objective(), rel=1e-5)
    assert report.rank_ratio == pytest.approx(values[-5].item() / 0.01, rel=1e-5)
    assert report.lowest_hessian_eigenvalue == pytest.approx(values[0].item(), rel=1e-5)
    assert report.hessian_below_l2
    assert not fit.using(estimator="opg").diagnostics.hessian_below_l2
    convex = sh.Delta.fit(
        nn.Linear(4, 3), (x, y), likelihood="categorical", l2=0.01, estimator="hessian"
    )
    assert not convex.diagnostics.hessian_below_l2


@pytest.mark.parametrize("estimator", ["opg", "jackknife"])
def test_auto_rank_grows_until_the_bounds_are_tight(estimator):
    model, x, y = mlp(3, 20, 30), torch.randn(900, 20), targets("categorical", 900)
    settings = {"likelihood": "categorical", "l2": 0.01, "estimator": estimator}
    loose, tight = (sh.Delta.fit(model, (x, y), tolerance=t, **settings) for t in (0.2, 0.005))
    assert loose.rank < tight.rank
    for fit, tolerance in ((loose, 0.2), (tight, 0.005)):
        p = fit.predict(x)
        assert p.error.norm() < 1.2 * tolerance * p.epistemic_std.norm()


@pytest.mark.parametrize("rank", [3, 12, 18])  # while λ_K > λ, or the inverse is exact
@pytest.mark.parametrize("estimator", ["sandwich", "jackknife"])
def test_product_bounds_hold_and_beat_the_triangle_inequality(monkeypatch, estimator, rank):
    model, x, y = problem()
    model, new = model.double(), torch.randn(200, 4)
    settings = {"likelihood": "categorical", "l2": 0.05, "rank": rank, "estimator": estimator}
    delta = sh.Delta.fit(model, (x, y), **settings)
    p, exact = delta.predict(new), Oracle(model, x, y, "categorical", 0.05).std(new, estimator)
    assert ((p.std_lower <= exact) & (exact <= p.std_upper)).all()
    # With nothing known about that part, the triangle inequality is what remains.
    monkeypatch.setattr(Covariance, "_outside", lambda _, rows: rows.new_full((len(rows),), 1e99))
    plain = delta.predict(new)
    assert ((plain.std_lower <= p.std_lower) & (p.std_upper <= plain.std_upper)).all()
    assert p.error.norm() < plain.error.norm()


def test_an_estimator_alone_predicts_the_same_from_a_smaller_file(tmp_path):
    model, x, y = problem("gaussian")
    names = [*ESTIMATORS, "refit"]
    fit = sh.Delta.fit(model, (x, y), likelihood="gaussian", l2=0.05, rank=8, estimator=names)
    for name in names:
        variant = fit.using(estimator=name, rank=5)
        variant.alone().save(tmp_path / name)
        loaded = sh.load(tmp_path / name, model)
        for field in ("epistemic_std", "aleatoric_std", "std_lower", "std_upper"):
            assert getattr(loaded.predict(x), field).equal(getattr(variant.predict(x), field))
        assert len(loaded.stored().header["spectra"]) == 1 + (name in ("sandwich", "jackknife"))
        assert ("influence" in loaded.stored().header) == (name == "refit")
