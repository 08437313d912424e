"""Targets as they come, against torch's own losses."""

import pytest
import torch
from cases import Wired, mlp
from oracles import LossOracle, relative_error
from torch import nn
from torch.nn import functional as F

import sigmahat as sh
from sigmahat.delta import propagation, pushforward, request

N, L2 = 12, 0.05
ESTIMATORS = ["ggn", "jackknife", "hessian"]


def pixelwise(classes):
    return nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, classes, 1))


def with_holes(targets, hole):
    kept = torch.rand(targets.shape) > 0.3
    kept[..., 0] = True  # a row without any target does not count towards N
    return targets.where(kept, hole)


def entropy(raw, y, _):
    return F.cross_entropy(raw, y.double() if y.is_floating_point() else y, reduction="sum")


def where_known(loss):
    def masked(raw, y, _):
        known = ~y.isnan() & (y != -100)
        return loss(raw.view_as(y)[known], y[known].double(), reduction="sum")

    return masked


def over_classes(raw):
    return raw.softmax(1)


def images():
    return torch.randn(N, 1, 3, 3)


def rows():
    return torch.randn(N, 4)


BINARY = where_known(F.binary_cross_entropy_with_logits)
# The model, inputs, targets and likelihood; then torch's loss, and the mean.
CASES = {
    "pixels": lambda: (
        (pixelwise(3), images(), with_holes(torch.randint(3, (N, 3, 3)), -100), "categorical"),
        (entropy, over_classes),
    ),
    "soft pixels": lambda: (
        (pixelwise(3), images(), torch.randn(N, 3, 3, 3).softmax(1), "categorical"),
        (entropy, over_classes),
    ),
    "as many tokens as classes": lambda: (
        (mlp(3), torch.randn(N, 3, 4), with_holes(torch.randint(3, (N, 3)), -100), "categorical"),
        (lambda raw, y, n: entropy(raw.mT, y, n), lambda raw: raw.softmax(2)),
    ),
    "masks": lambda: (
        (pixelwise(1), images(), with_holes(torch.randint(2, (N, 3, 3)), -100), "bernoulli"),
        (BINARY, torch.sigmoid),
    ),
    "soft labels": lambda: (
        (mlp(3), rows(), torch.randn(N, 3).softmax(1), "categorical"),
        (entropy, over_classes),
    ),
    "missing labels": lambda: (
        (mlp(5), rows(), with_holes(torch.rand(N, 5).round(), torch.nan), "bernoulli"),
        (BINARY, torch.sigmoid),
    ),
    "missing counts": lambda: (
        (mlp(5), rows(), with_holes(torch.poisson(torch.full((N, 5), 2.0)), torch.nan), "poisson"),
        (where_known(F.poisson_nll_loss), torch.exp),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_error_bars_equal_the_dense_ones(case, tmp_path):
    (model, x, y, likelihood), (loss, mean) = CASES[case]()
    settings = {"likelihood": likelihood, "l2": L2, "rank": 999, "estimator": ESTIMATORS}
    sh.Delta.fit(model, (x, y), **settings).save(tmp_path)
    fitted, oracle = sh.load(tmp_path, model), LossOracle(model, x, y, loss, mean, L2)
    for estimator in ESTIMATORS:
        p = fitted.using(estimator=estimator).predict(x[:2])
        torch.testing.assert_close(p.mean, mean(model(x[:2])))
        assert relative_error(p.epistemic_std.flatten(1), oracle.std(x[:2], estimator)) < 1e-4


def test_missing_values_leave_each_target_its_own_regression():
    x = torch.randn(400, 2).double()
    y = x + torch.tensor([0.5, 2.0]) * torch.randn(400, 2)
    y[:300, 1] = torch.nan
    model, design = nn.Linear(2, 2).double(), F.pad(x, (0, 1), value=1)
    for column, kept in enumerate([slice(None), slice(300, None)]):
        solution = torch.linalg.lstsq(design[kept], y[kept, column]).solution
        model.weight.data[column], model.bias.data[column] = solution[:2], solution[2]
    noise = (y - model(x)).detach().square().nanmean(0).sqrt()
    p = sh.Delta.fit(model, (x, y), likelihood="gaussian", validation=(-x, -y)).predict(x)
    assert relative_error(p.aleatoric_std[0], noise) < 0.05
    sizes = p.epistemic_std.square().mean(0).sqrt() / (
        noise * (3 / torch.tensor([400, 100])).sqrt()
    )
    assert sizes.tolist() == pytest.approx([1, 1], abs=0.2)


@pytest.mark.parametrize("estimator", ["refit", "jackknife"])
@pytest.mark.parametrize(("most_exact", "allowed"), [(512, 1e-4), (0, 0.1)])
def test_draws_give_what_a_row_for_each_output_gives(estimator, most_exact, allowed, monkeypatch):
    model, x, y = pixelwise(3), torch.randn(N, 1, 4, 4), torch.randint(3, (N, 4, 4))
    fitted = sh.Delta.fit(model, (x, y), likelihood="categorical", estimator=estimator)
    finer = torch.randn(2, 1, 5, 7)
    by_rows = fitted.predict(finer)
    monkeypatch.setattr(propagation, "_MOST_ROWS_AT_POSITIONS", 0)
    monkeypatch.setattr(pushforward, "MOST_EXACT", most_exact)
    monkeypatch.setattr(pushforward, "DRAWS", 24)
    by_draws = fitted.predict(finer)
    assert by_draws.mean.shape == (2, 3, 5, 7)
    assert 0 < relative_error(by_draws.epistemic_std, by_rows.epistemic_std.double()) < allowed


def test_the_passes_do_not_grow_with_the_pixels(monkeypatch):
    monkeypatch.setattr(request, "_LEAST_ROWS", 64)
    passes, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: passes.append(1) or grad(*a, **k))
    counts = []
    for side in (20, 40):
        x = torch.randn(8, 1, side, side)
        fitted = sh.Delta.fit(nn.Conv2d(1, 1, 3, padding=1), (x, x > 0), likelihood="bernoulli")
        assert fitted.predict(x).epistemic_std.shape == x.shape
        counts.append(len(passes) - sum(counts))
    assert counts[1] <= counts[0]


def test_a_sketch_over_pixels_is_near_the_whole(monkeypatch):
    model, x, y = pixelwise(3), torch.randn(40, 1, 6, 6), torch.randint(3, (40, 6, 6))
    settings = {"likelihood": "categorical", "l2": 1.0, "estimator": "ggn"}
    whole = sh.Delta.fit(model, (x, y), **settings)
    monkeypatch.setattr(request, "_MOST_ROOTS", 10)
    sketch = sh.Delta.fit(model, (x, y), **settings)
    assert (sketch.diagnostics.sketched, whole.diagnostics.sketched) == (True, False)
    assert relative_error(*(each.predict(x[:1]).epistemic_std for each in (sketch, whole))) < 0.03


@pytest.mark.parametrize("make", [pixelwise, mlp])
def test_wrapped_networks_have_a_softmax_at_each_position(make):
    networks, x = [make(3) for _ in range(3)], torch.randn(5, 1, 4, 4)
    each = torch.stack([n(x).softmax(1 if make is pixelwise else -1) for n in networks]).detach()
    p = sh.Ensemble.wrap(networks, likelihood="categorical").predict(x)
    torch.testing.assert_close(p.mean, each.mean(0))
    torch.testing.assert_close(p.epistemic_std, each.std(0, correction=0))
    assert p.score.shape == p.information.shape == (5,)


@pytest.mark.parametrize("first_length", [1, 3])
def test_the_classes_of_tied_embeddings_are_found_without_targets(first_length):
    def tied():
        return Wired(lambda m, x: m.table(x) @ m.table.weight.T, table=nn.Embedding(3, 2))

    wrapped = sh.Ensemble.wrap([tied(), tied()], likelihood="categorical")
    for length in (first_length, 5):
        mean = wrapped.predict(torch.randint(3, (4, length))).mean
        torch.testing.assert_close(mean.sum(2), torch.ones(4, length))


def test_a_yes_or_no_for_each_token_is_calibrated_at_any_length():
    model, x = Wired(lambda m, x: m.net(x)[..., 0], net=mlp(1)), torch.randn(3, N, 5, 4)
    fitted = sh.Delta.fit(model, (x[0], x[0, ..., 0] > 0), likelihood="bernoulli")
    calibrated = sh.calibrate(fitted, (x[1], x[1, ..., 0] > 0))
    assert calibrated.predict(x[2, :, :3]).sets.shape == (N, 3, 2)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_a_segmentation_is_trained_calibrated_and_scored_by_pixel(likelihood, tmp_path):
    def sample(count, side):
        x = torch.randn(count, 1, side, side)
        return x, with_holes((x[:, 0] + 0.5 * torch.randn(count, side, side) > 0).long(), -100)

    def make():
        return pixelwise(2 if likelihood == "categorical" else 1)

    recipe = {"members": 2, "steps": 60, "learning_rate": 0.1}
    hybrid = sh.Hybrid.fit(make, sample(30, 5), likelihood=likelihood, **recipe)
    sh.calibrate(hybrid, sample(4, 20), level=0.95).save(tmp_path)
    calibrated, (x, y) = sh.load(tmp_path, make), sample(20, 9)
    p, scores, known = calibrated.predict(x), sh.quality(calibrated, (x, y)), y >= 0
    ones = p.mean[:, -1]
    sets = p.sets.movedim(1, -1) if likelihood == "categorical" else p.sets[:, 0]
    assert scores["accuracy"] == pytest.approx(float((ones.round() == y)[known].double().mean()))
    assert scores["accuracy"] > 0.8
    inside = sets[known].gather(1, y[known][:, None]).double().mean()
    assert (
        scores["conformal_coverage"]
        == pytest.approx(float(inside))
        == pytest.approx(0.95, abs=0.02)
    )


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: {"logits": m.net(x), "hidden": x},
        lambda m, x: {"out": m.net(x), "aux": x},
        lambda m, x: {"loss": x.sum(), "scores": m.net(x)},
        lambda m, x: (x.sum(), m.net(x), x),
    ],
)
def test_predictions_are_found_among_other_outputs(wiring):
    net, data = mlp(), (rows(), torch.randint(3, (N,)))
    fits = (sh.Delta.fit(m, data, likelihood="categorical") for m in (Wired(wiring, net=net), net))
    torch.testing.assert_close(*(each.predict(data[0]).epistemic_std for each in fits))


def test_features_in_front_of_the_logits_are_refused():
    model, x = Wired(lambda m, x: (x, m.net(x)), net=nn.Linear(4, 3)), torch.randn(60, 4)
    with pytest.raises(ValueError, match="part 1 fits the labels"):
        sh.Delta.fit(model, (x, model(x)[1].argmax(1)), likelihood="categorical")
