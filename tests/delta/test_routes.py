"""Each fast route through the linear algebra, against the dense answer."""

import pytest
import torch
from cases import mlp, targets
from hypothesis import given
from hypothesis import strategies as st
from oracles import Oracle, relative_error
from torch import nn

import sigmahat as sh
from sigmahat.core.quick_products import quick_products
from sigmahat.delta import band_products, fitting, heavy_first, row_matrix, row_spectrum
from sigmahat.delta.eigensolver import TOLERANCE, Eigensolver, Operator
from sigmahat.delta.products import add_gram, mirror


@pytest.mark.parametrize("small_work", [0, 10**12], ids=["float32", "float64"])
@pytest.mark.parametrize("estimator", ["opg", "jackknife"])
@pytest.mark.parametrize("route", ["weights", "kernel", "stored", "streamed"])
def test_every_route_gives_the_oracles_answer(monkeypatch, route, estimator, small_work):
    monkeypatch.setattr(fitting, "_SMALL_WORK", small_work)
    monkeypatch.setattr(band_products, "_BAND_ROWS", 90)
    monkeypatch.setattr(row_spectrum, "cheapest_route", lambda *_: route)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), mlp(3, 32, 20))
    x, y = torch.randn(200, 2, 10), targets("categorical", 200)
    settings = {"likelihood": "categorical", "l2": 0.01, "rank": 15, "estimator": estimator}
    delta = sh.Delta.fit(model, (x, y), **settings)
    oracle = Oracle(model, x, y, "categorical", 0.01)
    expected = oracle.approximation("opg" if estimator == "opg" else "ggn")[0][:15]
    assert relative_error(delta.eigenvalues, expected) < 1e-5
    assert (
        relative_error(delta.predict(x[:5]).epistemic_std, oracle.std(x[:5], estimator, 15)) < 1e-4
    )


@pytest.mark.parametrize("estimator", ["opg", "jackknife"])
def test_a_streamed_search_stores_the_rows_that_fit(monkeypatch, estimator):
    monkeypatch.setattr(row_spectrum, "_STREAMED_BLOCK", 4)
    monkeypatch.setattr(row_spectrum, "cheapest_route", lambda *_: "streamed")
    stored, store = [], band_products.BandProducts.store
    monkeypatch.setattr(
        band_products.BandProducts, "store", lambda *a: stored.append(a[1]) or store(*a)
    )
    model = nn.Sequential(nn.Conv1d(10, 20, 3), nn.Tanh(), nn.Flatten(), nn.Linear(40, 3)).double()
    x, y = torch.randn(300, 10, 4), targets("categorical", 300)
    settings = {"likelihood": "categorical", "l2": 0.01, "rank": 8, "estimator": estimator}
    delta = sh.Delta.fit(model, (x, y), memory_gb=2e-3 * (1 + (estimator != "opg")), **settings)
    assert stored
    assert all(0 < rows < 300 for rows in stored)
    expected = Oracle(model, x, y, "categorical", 0.01).std(x[:5], estimator, 8)
    assert relative_error(delta.predict(x[:5]).epistemic_std, expected) < 1e-4


@pytest.mark.parametrize(
    ("rows", "weights", "stored", "rank", "route"),
    [
        (10**6, 650, 75, 100, "weights"),
        (5000, 10**6, 3000, 100, "kernel"),
        (50_000, 10_000, 6000, 600, "stored"),
        (50_000, 93_000, 56_000, 600, "streamed"),
    ],
)
def test_the_route_suits_the_size(rows, weights, stored, rank, route):
    costs = row_spectrum.route_costs(rows, weights, stored, rank)
    assert row_spectrum.cheapest_route(costs, 750_000_000) == route


def test_hessian_by_lanczos():
    model, x, y = mlp(3, 30, 25), torch.randn(40, 30), targets("categorical", 40)
    delta = sh.Delta.fit(
        model, (x, y), likelihood="categorical", l2=0.01, rank=20, estimator="hessian"
    )
    oracle = Oracle(model, x, y, "categorical", 0.01)
    assert 0 < delta.diagnostics.eigen_residual <= TOLERANCE
    assert relative_error(delta.eigenvalues, oracle.approximation("hessian")[0][:20]) < 1e-5
    assert relative_error(delta.predict(x).epistemic_std, oracle.std(x, "hessian", 20)) < 1e-4


@pytest.mark.parametrize(("share", "corrected"), [(2e-5, True), (0.3, False)])
@pytest.mark.parametrize("estimator", ["opg", "ggn", "sandwich", "jackknife"])
def test_light_rows_are_added_afterwards_or_the_search_starts_again(
    monkeypatch, estimator, share, corrected
):
    monkeypatch.setattr(heavy_first, "_WORTH_SPLITTING", 0)
    monkeypatch.setattr(row_matrix, "LIGHT_SHARE", share)
    outcomes, correct = [], heavy_first.HeavyFirst._corrected
    monkeypatch.setattr(
        heavy_first.HeavyFirst,
        "_corrected",
        lambda *a: outcomes.append(correct(*a)) or outcomes[-1],
    )
    model, x = mlp().double(), torch.randn(400, 4)
    model[2].weight.data *= 30
    y = model(x.double()).argmax(1)
    settings = {"likelihood": "categorical", "l2": 0.01, "rank": 20, "estimator": estimator}
    p = sh.Delta.fit(model, (x, y), **settings).predict(x)
    oracle = Oracle(model, x, y, "categorical", 0.01)
    assert [each is not None for each in outcomes] == [corrected]
    assert relative_error(p.epistemic_std, oracle.std(x, estimator, 20)) < (
        1e-4 if corrected else 1e-9
    )
    exact = oracle.std(x, estimator)
    assert ((p.std_lower <= exact) & (exact <= p.std_upper)).all()


def test_a_direction_that_only_light_rows_have_is_not_missed(monkeypatch):
    monkeypatch.setattr(heavy_first, "_WORTH_SPLITTING", 0)
    x = torch.zeros(400, 6)
    x[:160, :5], x[160:, 5] = torch.randn(160, 5) * torch.tensor([100, 100, 0.1, 0.1, 0.1]), 1
    model, y = nn.Linear(6, 1, bias=False), torch.zeros(400)
    settings = {"likelihood": "gaussian", "noise": 1, "l2": 0.1, "rank": 3, "estimator": "ggn"}
    assert sh.Delta.fit(model, (x, y), **settings).eigenvalues[2].item() == pytest.approx(
        240 / 400 + 0.1
    )


def solver_for(values, block, vectors_of_room):
    size = len(values)
    basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64))[0]
    matrix = (basis * values @ basis.T).float()
    operator = Operator(size, torch.float32, torch.device("cpu"), lambda v: v @ matrix, block)
    return Eigensolver(operator, vectors_of_room * size * 4), matrix


STEPS = torch.arange(1.0, 801, dtype=torch.float64)
SPECTRA = {
    "decaying": 10 / STEPS,
    "slowly decaying": 1 - STEPS / 1000,
    "indefinite": torch.cat([3 / STEPS[:400], -9 / STEPS[:400]]),
    "rank five": (STEPS <= 5) * STEPS,
    "repeated": (STEPS <= 25) + 0.1 / STEPS * (STEPS > 25),
    "zero": 0 * STEPS,
}


@pytest.mark.parametrize("room", [190, 1000], ids=["restarting", "roomy"])
@pytest.mark.parametrize("name", SPECTRA)
def test_lanczos_finds_the_top_of_hard_spectra(name, room):
    solver, matrix = solver_for(SPECTRA[name], 8, room)
    for rank in (12, 30):  # the second call carries on from the first
        values, vectors, residual, _ = solver.top(rank, 0.01)
        expected = SPECTRA[name].sort(descending=True).values[:rank]
        assert residual <= TOLERANCE
        assert ((values - expected).abs() <= TOLERANCE * (expected + 0.01)).all()
        assert (vectors.T @ vectors - torch.eye(rank)).abs().max() < 1e-5
        errors = (matrix @ vectors - vectors * values).norm(dim=0)
        assert (errors <= 1.1 * TOLERANCE * (expected + 0.01)).all()


@given(
    st.integers(1, 700), st.integers(200, 700), st.integers(1, 700), st.booleans(), st.booleans()
)
def test_fast_product_equals_the_plain_one(m, k, n, flip_left, flip_right):
    left = torch.randn(k, m).T if flip_left else torch.randn(m, k + 3)[:, 3:]
    right = torch.randn(n, k).T if flip_right else torch.randn(k, n + 3)[:, 3:]
    before = torch.backends.mkldnn.matmul.fp32_precision
    with quick_products(torch.device("cpu")):
        products = left @ right, left.expand(2, m, k) @ right.expand(2, k, n)
    for product in products:
        assert (product - left.double() @ right.double()).abs().max() < 1e-3
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_gram_by_triangles():
    rows, gram = torch.randn(1100, 90), torch.zeros(1100, 1100)
    add_gram(gram, rows[:, :40])
    add_gram(gram, rows[:, 40:])
    mirror(gram)
    assert relative_error(gram, rows.double() @ rows.double().T) < 1e-6


@pytest.mark.parametrize("route", ["kernel", "weights"])
def test_a_direction_that_the_data_never_show_counts_but_is_not_stored(monkeypatch, route):
    monkeypatch.setattr(row_spectrum, "cheapest_route", lambda *_: route)
    model = nn.Linear(4, 1)
    x = torch.randn(30, 4) * torch.tensor([1, 1, 1, 0])
    y = torch.randn(30, 1)
    delta = sh.Delta.fit(model, (x, y), likelihood="gaussian", l2=0.01, estimator="ggn", rank=5)
    assert delta.stored().arrays["ggn/vectors"].shape == (5, 4)
    new = torch.randn(3, 4)
    assert (
        relative_error(
            delta.predict(new).epistemic_std, Oracle(model, x, y, "gaussian", 0.01).std(new)
        )
        < 1e-5
    )


def test_auto_rank_measures_the_bounds_once_for_each_rank(monkeypatch):
    ranks, measure = [], fitting._relative_errors
    monkeypatch.setattr(
        fitting, "_relative_errors", lambda p, each: ranks.append(each[0].rank) or measure(p, each)
    )
    model, x, y = mlp(3, 20, 30), torch.randn(900, 20), targets("categorical", 900)
    delta = sh.Delta.fit(model, (x, y), likelihood="categorical", l2=0.01, tolerance=0.05)
    assert ranks == sorted(set(ranks))
    assert ranks[-1] == delta.rank
