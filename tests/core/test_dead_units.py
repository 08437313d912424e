import pytest
import torch
from cases import Wired, kill
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from sigmahat.core.dead_units import shrink
from sigmahat.models.lenet import lenet


@given(st.lists(st.sets(st.integers(0, 31), max_size=31), min_size=4, max_size=4).filter(any))
def test_shrunk_lenet_is_the_same_function(dead):
    model, x = lenet((1, 24, 22), 3), torch.randn(5, 1, 24, 22)
    layers = list(model.named_children())
    for (_, producer), (_, consumer), units in zip(layers, layers[1:], dead, strict=False):
        kill(producer, consumer, list(units))
    shrunk = shrink(model, x)
    for (name, layer), units in zip(layers, dead, strict=False):
        assert len(shrunk.module.get_submodule(name).weight) == len(layer.weight) - len(units)
    new = torch.randn_like(x)
    torch.testing.assert_close(shrunk.module(new), model(new), atol=1e-4, rtol=1e-4)
    for name, weight in shrunk.module.named_parameters():
        assert torch.equal(weight, model.get_parameter(name).take(shrunk.positions[name]))


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.b(x + m.a(x).relu()),
        lambda m, x: m.b(m.a(x).sigmoid()),
        lambda m, x: m.b(m.a(x).relu()) + m.b(x),
        lambda m, x: m.b(m.a(x).relu()) + m.a.bias,
        lambda m, x: m.b(m.a(x).relu()) if x.sum() > 0 else x,
        lambda m, x: m.b(F.avg_pool1d(m.a(x), 3, 1, 1)),
    ],
    ids=["residual", "sigmoid", "called twice", "weight reused", "control flow", "mixed units"],
)
def test_units_that_could_matter_are_left_alone(wiring):
    model = Wired(wiring, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    kill(model.a, model.b, [2])
    assert shrink(model, torch.rand(7, 4)) is None


def test_a_silent_unit_with_outgoing_weights_is_not_dead():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[0].weight.data[2] = model[0].bias.data[2] = 0
    assert shrink(model, torch.rand(7, 4)) is None
