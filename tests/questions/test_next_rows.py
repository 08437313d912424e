import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import sigmahat as sh

METHODS = ["refit", "sandwich", "bootstrap", "ensemble", "hybrid", "calibrated refit"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("likelihood", ["categorical", "heteroscedastic"])
def test_near_duplicates_come_last(fitted, method, likelihood):
    pool = torch.randn(12, 4).repeat(50, 1) + 1e-4 * torch.randn(600, 4)
    chosen = fitted(method, likelihood).next_rows(pool, 20)
    assert len(set((chosen[:11] % 12).tolist())) == 11
    assert len(set(chosen.tolist())) == 20


def test_rows_come_from_where_the_training_data_say_nothing():
    x, model = torch.randn(200, 4) * torch.tensor([1, 1, 0, 0]), nn.Linear(4, 1)
    settings = {"likelihood": "gaussian", "noise": 1, "estimator": "ggn", "l2": 0.005}
    delta = sh.Delta.fit(model, (x, model(x).detach()), **settings)
    pool = torch.cat([x, torch.eye(4)[2:].repeat(5, 1)])
    assert sorted(pool[delta.next_rows(pool, 2)].argmax(1).tolist()) == [2, 3]


@pytest.mark.parametrize("method", ["ggn", "ensemble"])
def test_a_sketch_estimates_the_variance_over_the_noise(fitted, method):
    predictor, x = fitted(method, "gaussian"), torch.randn(30, 4)
    p = predictor.predict(x)
    unit = p.aleatoric_std if method == "ggn" else 0.5  # before the scale and the floor
    ratio = predictor.variation().sketch(x).norm(dim=1) / (p.epistemic_std / unit).norm(dim=1)
    assert (ratio - 1).abs().max() < 0.2


@pytest.mark.parametrize("method", ["refit", "hybrid"])
def test_batching_changes_nothing(fitted, method, monkeypatch):
    predictor, pool = fitted(method, "categorical"), torch.randn(60, 4)
    expected = predictor.next_rows(pool, 9)
    monkeypatch.setattr("sigmahat.core.reading.PIECE_BYTES", 25 * 16)
    assert predictor.next_rows(DataLoader(pool, 5, shuffle=True), 9).equal(expected)


def test_counts(fitted):
    delta, same = fitted("ggn", "categorical"), torch.ones(4, 4)
    assert sorted(delta.next_rows(same, 4).tolist()) == [0, 1, 2, 3]
    for count, message in ((5, "only 4 rows"), (0, "whole number"), (0.1, "whole number")):
        with pytest.raises(ValueError, match=message):
            delta.next_rows(same, count)
