"""A module that behaves differently in training is trained as written, shortcuts or not."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from cases import Wired, flat, kill, targets
from oracles import relative_error
from torch import nn
from torch.nn import functional as F

import sigmahat as sh
from sigmahat.core import streamlining
from sigmahat.core.dead_units import shrink
from sigmahat.core.early_pooling import EarlyPooling, pooling_early
from sigmahat.core.layouts import gains_from_channels_last, use_channels_last
from sigmahat.ensemble import stack_sizes

SHORT = {"likelihood": "categorical", "l2": 0.0, "steps": 4, "batch_size": 12, "device": "cpu"}


def network(in_training, in_evaluation=lambda h: h):
    def wiring(m, x):
        h = F.max_pool2d(m.conv(x).relu(), 2) * 1
        (in_training if m.training else in_evaluation)(h)
        return m.head(h.flatten(1))

    return Wired(wiring, conv=nn.Conv2d(2, 3, 3), head=nn.Linear(12, 3)).double()


def images():
    return torch.randn(12, 2, 6, 6).double()


def viewing(h):
    return h.view(len(h), -1)


DETOURS = {
    "view": viewing,
    "write through a view": lambda h: viewing(h).mul_(0.3),
    "write through flatten": lambda h: h.flatten(1)[:, :5].mul_(0.3),
    "write through contiguous": lambda h: h.contiguous().mul_(0.3),
}


@pytest.mark.parametrize("way", ["solo", "stacked", "dead units"])
@pytest.mark.parametrize("name", DETOURS)
def test_training_equals_a_plain_loop(monkeypatch, name, way):
    def make():
        model = network(DETOURS[name])
        kill(model.conv, model.head, [1], size=0)
        return model

    monkeypatch.setattr(stack_sizes, "most_members", lambda _: 2 if way == "stacked" else 1)
    x, y, settings = images(), targets("categorical", 12), {"schedule": [(0, 0.01)], **SHORT}
    fit = sh.Ensemble.fit(make, (x, y), members=2, drop_dead_units=way == "dead units", **settings)
    model = fit.members[1].build(make)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert relative_error(flat(fit.networks[1]), flat(model)) < 1e-7


@pytest.mark.parametrize("name", DETOURS)
def test_a_detour_in_evaluation_alone_is_followed_too(monkeypatch, name):
    monkeypatch.setattr(streamlining, "_WORTH_TRACING", 0)
    make, data = partial(network, lambda h: h, DETOURS[name]), (images(), torch.arange(12) % 3)
    ensemble, plain = sh.Ensemble.fit(make, data, members=1, **SHORT), make().eval()
    plain.load_state_dict(ensemble.networks[0].state_dict())
    delta = sh.Delta.fit(plain, data, likelihood="categorical", l2=0.1, estimator="ggn")
    for predictor in (ensemble, delta):
        torch.testing.assert_close(predictor.predict(data[0]).mean, plain(data[0]).softmax(1))


def test_predicting_leaves_a_network_fit_for_more_training(monkeypatch):
    monkeypatch.setattr(streamlining, "_WORTH_TRACING", 0)
    model, x = network(viewing), images()
    ensemble = sh.Ensemble.wrap([model], likelihood="categorical")
    ensemble.predict(x)
    assert ensemble.networks[0].train()(x).equal(model(x))


def test_a_write_that_the_probe_does_not_feel_is_still_made():
    model, x = network(lambda h: viewing(h).clamp_(max=50)), images()
    torch.testing.assert_close(pooling_early(model, x)(1000 * x), model(1000 * x))


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand(()).item()])
def test_a_way_that_is_taken_at_random_is_tried(draw):
    assert not gains_from_channels_last(network(lambda h: draw() < 0.3 and viewing(h)), images())


def test_dropout_and_batch_norm_keep_their_shortcuts_and_feel_no_trial():
    block = nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), nn.Conv2d(3, 4, 1)
    body = nn.Sequential(*block, nn.BatchNorm2d(4), nn.Dropout2d())
    model = Wired(lambda m, x: m.body(x).mean((2, 3)), body=body).double()
    kill(body[0], body[4], [1], size=0)
    x, weights, generator = images(), flat(model), torch.get_rng_state()
    others = random.getstate(), repr(np.random.get_state())  # noqa: NPY002
    use_channels_last(model, x)
    assert body[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert isinstance(pooling_early(model, x), EarlyPooling)
    assert list(shrink(model, x).units) == ["body.0"]
    assert flat(model).equal(weights)
    assert torch.get_rng_state().equal(generator)
    assert (random.getstate(), repr(np.random.get_state())) == others  # noqa: NPY002


def test_a_count_that_forward_keeps_is_not_traced_away():
    def counting(m, x):
        m.calls += 1
        return m.b(m.a(x).relu()) * (m.calls > 1000 or 2)

    model = Wired(counting, a=nn.Linear(4, 4), b=nn.Linear(4, 3), calls=0)
    kill(model.a, model.b, [1])
    assert shrink(model, torch.randn(7, 4)) is None
