"""Factored, tiled and kept rows against the plain ones."""

import pytest
import torch
from cases import mlp, problem, targets
from oracles import Oracle, relative_error
from torch import nn

import sigmahat as sh
from sigmahat.delta import budget, derivatives, fitting, heavy_first, row_matrix, rows
from sigmahat.delta.rows import Dense, Outer, Rows


@pytest.mark.parametrize("tile", [1, 150, 2**20])
@pytest.mark.parametrize("used", [0, 2, 12])
@pytest.mark.parametrize("directions", [1, 3])
def test_products_with_factors_equal_those_with_the_rows(monkeypatch, tile, used, directions):
    monkeypatch.setattr(rows, "_TILE_FLOATS", tile)
    inputs = torch.randn(1, 9, 12) * (torch.randperm(12) < used)
    outer = Outer(inputs, torch.randn(directions, 9, 7))
    factored = Rows([Dense(torch.randn(directions, 9, 5)), outer])
    plain, vectors = factored.dense().double(), torch.randn(89, 4)
    assert relative_error(factored.times(vectors), plain @ vectors.double()) < 1e-6
    coefficients, total = torch.randn(directions, 9, 4), vectors.clone()
    factored.add_combinations(total, coefficients)
    expected = vectors + torch.einsum("rnp,rnk->pk", plain, coefficients.double())
    assert relative_error(total, expected) < 1e-6


def counted_examples(monkeypatch):
    counts, at = [], derivatives.Derivatives.at
    monkeypatch.setattr(
        derivatives.Derivatives, "at", lambda self, x: counts.append(len(x)) or at(self, x)
    )
    return counts


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("estimator", ["opg", "ggn", "jackknife"])
def test_kept_rows_save_a_pass_and_change_nothing(monkeypatch, estimator, keep):
    monkeypatch.setattr(heavy_first, "_WORTH_SPLITTING", 0)
    monkeypatch.setattr(fitting, "_SMALL_WORK", 0)
    monkeypatch.setattr(row_matrix, "LIGHT_SHARE", 2e-5)
    monkeypatch.setattr(row_matrix, "_REORDER_BYTES", 5000)
    monkeypatch.setattr(derivatives, "_CPU_CHUNK_BYTES", 0)
    if not keep:
        monkeypatch.setattr(budget.MatrixBudget, "for_kept_rows", 0)
    model, x, counts = mlp(), torch.randn(400, 4), counted_examples(monkeypatch)
    model[2].weight.data *= 30
    y = model(x).argmax(1)
    delta = sh.Delta.fit(
        model, (x, y), likelihood="categorical", l2=0.01, rank=20, estimator=estimator
    )
    surveys = 1 if estimator == "opg" else 2
    assert (sum(counts) < 400 * (surveys + 0.5)) == keep
    expected = Oracle(model, x, y, "categorical", 0.01).std(x[:20], estimator, 20)
    assert relative_error(delta.predict(x[:20]).epistemic_std, expected) < 1e-3


def test_rows_are_not_kept_if_a_branch_changes_their_layout(monkeypatch):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 3)

        def forward(self, x):
            return self.b(x @ self.a.weight.T + self.a.bias if (x > 5).any() else self.a(x))

    monkeypatch.setattr(derivatives, "_CPU_CHUNK_BYTES", 0)
    model, x, y = Branching(), torch.randn(100, 4), targets("categorical", 100)
    x[50, 0] = 6
    delta = sh.Delta.fit(
        model, (x, y), likelihood="categorical", l2=0.05, estimator="ggn", rank=100
    )
    expected = Oracle(model, x, y, "categorical", 0.05).std(x[:9])
    assert relative_error(delta.predict(x[:9]).epistemic_std, expected) < 1e-5


@pytest.mark.parametrize("estimator", ["opg", "jackknife"])
def test_the_class_that_follows_from_the_others_equals_its_own_pass(estimator):
    model, x, y = problem()
    model[2].weight.data *= 20
    delta = sh.Delta.fit(
        model, (x, y), likelihood="categorical", l2=0.05, rank=9, estimator=estimator
    )
    together = delta.predict(x).epistemic_std
    apart = torch.cat([delta.predict(x, outputs=[c]).epistemic_std for c in range(3)], dim=1)
    torch.testing.assert_close(together, apart, rtol=1e-4, atol=0)


@pytest.mark.parametrize("frozen", ["0.weight", "0.bias"])
def test_a_weight_or_bias_without_its_partner(frozen):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 3))
    model.get_parameter(frozen).requires_grad_(False)
    x, y = torch.randn(20, 2, 4), targets("categorical", 20)
    delta = sh.Delta.fit(
        model, (x, y), likelihood="categorical", l2=0.05, estimator="ggn", rank=100
    )
    expected = Oracle(model, x, y, "categorical", 0.05).std(x)
    assert delta._network.path == "taped"
    assert relative_error(delta.predict(x).epistemic_std, expected) < 1e-5
