"""Frozen layers run once, and nothing else changes."""

import pytest
import torch
from cases import Wired, flat, mlp, targets
from oracles import relative_error
from torch import nn
from torch.utils.data import DataLoader, Dataset

import sigmahat as sh
from sigmahat.core.examples import Examples
from sigmahat.core.features import resumed
from sigmahat.core.frozen import Cut
from sigmahat.core.network import call


def backbone(*more):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(4, 9), *more, nn.Tanh(), nn.Linear(9, 5)).requires_grad_(
            False
        )


def counted(part, counts):
    part[0].register_forward_hook(lambda _, inputs, __: counts.append(len(inputs[0])))
    return part


def wired(wiring, *more):
    return Wired(
        wiring, a=backbone(*more), b=backbone(), head=nn.Linear(5, 3), skip=nn.Linear(4, 3)
    )


def with_width():
    model = wired(lambda m, x: m.head(m.a(x) / m.a.width))
    model.a.width = 5
    return model


def counting(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.head(m.a(x))


# How many features the rest reads, or None if nothing can be skipped.
MODELS = {
    "one after another": (lambda: wired(lambda m, x: m.head(m.b(m.a(x).relu()[:, :4]))), 1),
    "in place": (lambda: wired(lambda m, x: m.head(m.a(x).mul_(2))), 1),
    "inputs too": (lambda: wired(lambda m, x: m.head(m.a(x)) + m.skip(x)), 2),
    "reads a part": (with_width, 1),
    "before dropout": (lambda: wired(lambda m, x: m.head(m.a(x)), nn.Dropout(0.0)), 1),
    "called twice": (lambda: wired(lambda m, x: m.head(m.a(x) + m.a(-x))), None),
    "counts its calls": (lambda: wired(counting), None),
    "after a trainable layer": (
        lambda: wired(lambda m, x: m.head(m.a(m.skip(x).detach()[:, [0, 1, 2, 2]]))),
        None,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_rest_gives_the_outputs_from_the_features_whatever_its_weights(name):
    make_model, count = MODELS[name]
    model, x = make_model(), torch.randn(20, 4)
    found = resumed([model], Examples(x, torch.zeros(20)), 10**6)
    assert (found and len(found[1].inputs)) == count
    if found:
        nn.init.normal_(model.head.weight)
        for _ in range(2):
            torch.testing.assert_close(call(found[0][0], found[1].inputs), model(x))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(9, affine=False)])
def test_what_draws_or_uses_the_batch_is_run_every_time(layer):
    model, x = nn.Sequential(backbone(layer), nn.Linear(5, 3)), torch.randn(7, 4)
    assert Cut.find(model.train(), x).parts == ["0.0"]
    assert Cut.find(model.eval(), x).parts == ["0"]


def test_there_is_no_cut_without_room_or_shared_weights_or_if_a_later_row_needs_more():
    model = wired(lambda m, x: m.head(m.a(x)) + (x[:, :1] > 50))
    data, other = Examples(torch.randn(20, 4), torch.zeros(20)), wired(model.wiring)
    assert resumed([model, other], data, 400)
    assert not resumed([model], data, 399)
    other.a[0].bias.data += 1
    assert not resumed([model, other], data, 400)
    data.inputs[19] = 60
    assert not resumed([model], data, 10**6)


@pytest.mark.parametrize(
    "settings",
    [
        {"estimator": ["jackknife", "refit", "hessian"]},
        {"estimator": "jackknife", "curvature": "kronecker"},
    ],
)
def test_delta_runs_them_once(monkeypatch, settings):
    counts, x, y = [], torch.randn(400, 4), targets("categorical", 400)
    model = nn.Sequential(counted(backbone(), counts).requires_grad_(), nn.Linear(5, 3))
    settings = settings | {"likelihood": "categorical", "l2": 0.1, "weights": "last_layer"}
    settings |= {"groups": torch.arange(400) // 2, "class_weight": [1, 2, 3]}
    delta = sh.Delta.fit(model, (x, y), **settings)
    assert 400 < sum(counts) < 600
    monkeypatch.setattr(Cut, "find", lambda *_: None)
    expected = sh.Delta.fit(model, (x, y), **settings).predict(x).epistemic_std
    assert relative_error(delta.predict(x).epistemic_std, expected.double()) < 1e-5


def test_the_packed_trainer_runs_them_once_for_all_members_and_steps(monkeypatch):
    counts, data = [], (torch.randn(400, 4), targets("categorical", 400))

    def make_model():
        return nn.Sequential(counted(backbone(), counts), nn.Linear(5, 3))

    settings = {
        "likelihood": "categorical",
        "members": 3,
        "resample": True,
        "steps": 30,
        "l2": 0.01,
    }
    quick = sh.Ensemble.fit(make_model, data, **settings)
    assert 400 < sum(counts) < 600
    counts.clear()
    p = quick.predict(data[0])
    assert 400 < sum(counts) < 600
    monkeypatch.setattr(Cut, "find", lambda *_: None)
    plain = sh.Ensemble.fit(make_model, data, **settings)
    for one, other in zip(quick.networks, plain.networks, strict=True):
        assert relative_error(flat(one), flat(other)) < 1e-5
    assert relative_error(p.epistemic_std, plain.predict(data[0]).epistemic_std.double()) < 1e-3


def test_augmented_rows_go_through_them_afresh():
    class Noisy(Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, row):
            return torch.randn(4), row % 3

    counts = []
    sh.Ensemble.fit(
        lambda: nn.Sequential(counted(backbone(), counts), nn.Linear(5, 3)),
        DataLoader(Noisy(), 10),
        **{"likelihood": "categorical", "members": 1, "steps": 15, "batch_size": 9, "l2": 0.01},
    )
    assert counts.count(9) == 15


def test_a_hybrid_takes_weights():
    x, y = torch.randn(30, 4), targets("categorical", 30)
    settings = {"likelihood": "categorical", "members": 2, "steps": 5, "l2": 0.05}
    hybrid = sh.Hybrid.fit(mlp, (x, y), weights="last_layer", **settings)
    assert [each.diagnostics.weights for each in hybrid.jackknives] == [21, 21]
