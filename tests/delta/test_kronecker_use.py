"""When Kronecker curvature is chosen, how it is sized, and what it says of itself."""

from functools import partial

import pytest
import torch
from cases import mlp, problem, targets, trained
from oracles import relative_error
from torch import nn
from torch.nn import functional

import sigmahat as sh
from sigmahat.delta import choosing
from sigmahat.delta import fitting as eigen_fitting
from sigmahat.delta.heavy_first import HeavyFirst
from sigmahat.delta.kronecker import fitting, size
from sigmahat.delta.kronecker.survey import Sampler, Survey
from sigmahat.delta.request import Request

KRONECKER = {"likelihood": "categorical", "curvature": "kronecker"}


def large(count=30):
    return mlp(3, 100, 3000), (torch.randn(count, 100), targets("categorical", count))


def counted_rows(model):
    counts = []
    model[0].register_forward_hook(lambda _, inputs, __: counts.append(len(inputs[0])))
    return counts


def test_the_default_takes_eigenpairs_while_they_are_quick_and_tight(monkeypatch):
    model, x, y = problem()

    def chosen(**settings):
        settings = {"likelihood": "categorical", "estimator": "opg", "l2": 1e-3} | settings
        return sh.Delta.fit(model, (x, y), **settings).diagnostics.curvature

    monkeypatch.setattr(choosing, "FEW_WEIGHTS", 0)
    assert chosen() == "eigenpairs"
    monkeypatch.setattr(choosing, "TYPICAL_AUTO_RANK", 1)
    monkeypatch.setattr(choosing, "_LONGEST", 1)
    started, fit = [], choosing.fit_eigenpairs
    monkeypatch.setattr(choosing, "fit_eigenpairs", lambda *a: started.append(1) or fit(*a))
    monkeypatch.setattr(choosing, "_QUICK", 2.1e5)  # enough to start, but not for tight bounds
    assert (chosen(), started) == ("kronecker", [1])
    monkeypatch.setattr(choosing, "_QUICK", 1)
    assert (chosen(), started) == ("kronecker", [1])
    assert chosen(rank=5) == chosen(estimator="sandwich") == "eigenpairs"
    assert chosen(curvature="eigenpairs") == "eigenpairs"


@pytest.mark.parametrize(("decay", "curvature"), [(0, "kronecker"), (1, "eigenpairs")])
def test_eigenpairs_are_given_up_as_soon_as_their_bounds_shrink_too_slowly(
    monkeypatch, decay, curvature
):
    monkeypatch.setattr(choosing, "FEW_WEIGHTS", 0)
    monkeypatch.setattr(eigen_fitting, "_FIRST_AUTO_RANK", 2)
    monkeypatch.setattr(Request, "largest_rank", lambda *_: 128)
    ranks, draft = [], HeavyFirst.draft
    monkeypatch.setattr(HeavyFirst, "draft", lambda *a: ranks.append(a[1]) or draft(*a))
    x = torch.randn(400, 300) * 0.9 ** (decay * torch.arange(300))
    settings = {"likelihood": "gaussian", "noise": 1, "estimator": "ggn", "l2": 1e-3}
    delta = sh.Delta.fit(nn.Linear(300, 1), (x, torch.randn(400, 1)), **settings)
    assert (delta.curvature, max(ranks)) == (curvature, 64 if decay else 8)


def test_a_large_network_asks_for_held_out_rows_before_any_pass_and_saves_small(tmp_path):
    model, (x, y) = large(300)
    counts, settings = counted_rows(model), {"likelihood": "categorical", "memory_gb": 0.1}
    with pytest.raises(ValueError, match=r"312,003 weights for 300 training rows.*validation="):
        sh.Delta.fit(model, (x, y), **settings)
    assert sum(counts) < 100
    delta = sh.Delta.fit(
        model, (x[:40], y[:40]), validation=(x[40:80], y[40:80]), **settings | {"memory_gb": 0.03}
    )
    assert "kronecker" in repr(delta)
    delta.save(tmp_path)
    assert (tmp_path / "predictor.npz").stat().st_size < 2.5 * 4 * 312_003
    p, again = delta.predict(x[-3:]), sh.load(tmp_path, model).predict(x[-3:])
    torch.testing.assert_close(vars(again), vars(p), rtol=0, atol=0)


def test_it_claims_no_bounds_and_has_no_rank_to_lower():
    model, x, y = problem()
    delta = sh.Delta.fit(model, (x, y), estimator=["refit", "ggn"], **KRONECKER)
    p, linear = delta.predict(x), delta.using(estimator="ggn").alone().predict(x)
    assert (p.std_lower.max(), p.std_upper.min()) == (0, 0.5)
    assert linear.error.isinf().all()
    assert delta.diagnostics.eigen_residual is delta.diagnostics.gradient_norm is None
    with pytest.raises(ValueError, match="no rank to lower"):
        delta.using(rank=3)
    with pytest.raises(ValueError, match="fitted estimator"):
        delta.using(estimator="opg")
    for settings in ({"rank": 3}, {"estimator": "hessian"}):
        with pytest.raises(ValueError, match="has no rank, and no Hessian"):
            sh.Delta.fit(model, (x, y), **KRONECKER, **settings)


def test_other_l2s_need_no_data():
    model, x, y = problem()
    first, second = (
        sh.Delta.fit(model, (x[:40], y[:40]), estimator="ggn", l2=l2, **KRONECKER) for l2 in (1, 2)
    )
    found = first.predict_each([first, first.using(l2=2)], x)
    for p, delta in zip(found, (first, second), strict=True):
        torch.testing.assert_close(p.epistemic_std, delta.predict(x).epistemic_std)
    assert first.tune_l2((x[40:], y[40:])).l2 == second.tune_l2((x[40:], y[40:])).l2


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_held_out_rows_set_the_variance_to_a_share_of_the_gap(monkeypatch, likelihood):
    monkeypatch.setattr(size, "_OUTPUTS", 1500)
    x, classes = torch.randn(340, 4), likelihood == "categorical"
    y = x[:, :3] + torch.randn(340, 3) if classes else x[:, :1] + torch.randn(340, 1) / 2
    y, loss = (y.argmax(1), functional.cross_entropy) if classes else (y, functional.mse_loss)
    model = trained(mlp(3 if classes else 1, hidden=200), x[:40], y[:40], loss, 150)
    settings = KRONECKER | {"likelihood": likelihood, "validation": (x[40:], y[40:])}
    p = sh.Delta.fit(model, (x[:40], y[:40]), **settings).predict(x)
    errors = (p.mean - (functional.one_hot(y) if classes else y)).square().sum(1)
    variance = p.epistemic_std[40:].square().sum(1).mean().item()
    held_out, training = errors[40:].mean().item(), errors[:40].mean().item()
    assert variance == pytest.approx(0.4 * (held_out - training), rel=0.05)
    if not classes:
        assert p.total_std[40:].square().mean().item() == pytest.approx(held_out, rel=0.05)


def test_a_linear_regression_gets_its_noise_and_size_from_the_training_rows():
    x, model = torch.randn(2000, 20), nn.Linear(20, 1, bias=False)
    y = x.sum(1, keepdim=True) + torch.randn(2000, 1) / 2
    model.weight.data = torch.linalg.lstsq(x, y).solution.T.contiguous()
    p = sh.Delta.fit(model, (x, y), likelihood="gaussian", curvature="kronecker").predict(x[:9])
    noise = ((model(x).detach() - y).square().sum() / (2000 - 20)).sqrt()
    exact = noise * (x[:9] @ (x.T @ x).inverse() * x[:9]).sum(1, keepdim=True).sqrt()
    assert p.aleatoric_std[0].item() == pytest.approx(noise.item(), rel=1e-3)
    assert relative_error(p.epistemic_std, 1.1**0.5 * exact.double()) < 0.04  # with the seed's 0.1


def test_drawn_rows_give_the_error_bars_of_all(monkeypatch):
    model, x, y = problem(count=3000)
    settings = KRONECKER | {"estimator": "ggn", "l2": 0.01}
    every = sh.Delta.fit(model, (x, y), **settings)
    monkeypatch.setattr(fitting, "_QUICK", 0)
    few = sh.Delta.fit(model, (x, y), **settings)
    assert (every.diagnostics.drawn_rows, every.diagnostics.sketched) == (3000, False)
    assert few.diagnostics.drawn_rows <= 1024
    assert few.diagnostics.cost == pytest.approx(every.diagnostics.cost)
    assert relative_error(*(e.predict(x[:50]).epistemic_std.double() for e in (few, every))) < 0.07
    assert sh.Delta.fit(model, (x, y), tolerance=1e-9, **settings).diagnostics.drawn_rows == 3000


def test_drawn_groups_are_whole_and_right_on_average():
    masses, groups = torch.rand(60, 2).double() ** 4, torch.arange(60) % 20
    sampler = Sampler(Survey(0, masses, masses), groups, torch.Generator().manual_seed(0))
    total = torch.zeros(60).double()
    for _ in range(500):
        rows, shares = sampler.drawn(8, 8)
        assert set(groups[rows].unique_consecutive(return_counts=True)[1].tolist()) == {3}
        total[rows] += shares
    assert relative_error(total / 500, torch.ones(60).double()) < 0.12


def test_segmentation_is_sized_and_predicted_by_draws():
    model = nn.Sequential(nn.Conv2d(1, 70, 3, padding=1), nn.Tanh(), nn.Conv2d(70, 3, 1))
    x, y = torch.randn(44, 1, 6, 6), torch.randint(3, (44, 6, 6))
    y[:, 0] = -100
    delta = sh.Delta.fit(model, (x[:20], y[:20]), validation=(x[20:], y[20:]), **KRONECKER)
    std, few = delta.predict(x[:4]).epistemic_std, delta.predict(x[:4], outputs=range(40))
    assert std.shape == (4, 3, 6, 6)
    assert 0 < relative_error(std.flatten(1)[:, :40], few.epistemic_std.double()) < 0.2


def test_a_hybrid_asks_before_it_trains_and_then_takes_kronecker_curvature(monkeypatch):
    (_, (x, y)), trainings, fit = large(50), [], sh.Ensemble.fit
    monkeypatch.setattr(sh.Ensemble, "fit", lambda *a, **k: trainings.append(1) or fit(*a, **k))
    settings = {
        "likelihood": "categorical",
        "members": 2,
        "steps": 3,
        "l2": 0.01,
        "memory_gb": 0.003,
    }
    hybrid = partial(sh.Hybrid.fit, lambda: mlp(3, 100, 200), (x[:30], y[:30]), **settings)
    with pytest.raises(ValueError, match="validation="):
        hybrid()
    with pytest.raises(ValueError, match="module or weight"):
        hybrid(weights="head")
    assert not trainings
    fitted = hybrid(validation=(x[30:], y[30:]))
    assert fitted.jackknives[0].curvature == "kronecker"
    assert fitted.predict(x).epistemic_std.min() > 0
