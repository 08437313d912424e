"""Convolutions that pool early, against the same modules run plainly."""

import random

import pytest
import torch
from cases import Wired
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from sigmahat.core import deferred
from sigmahat.core.convolutions import stacked_conv2d
from sigmahat.core.early_pooling import EarlyPooling, pooling_early
from sigmahat.core.network import call, duplicate

pairs = st.tuples(st.integers(1, 2), st.integers(1, 2))
geometries = st.fixed_dictionaries(
    {
        "kernel_size": st.tuples(st.integers(1, 3), st.integers(1, 3)),
        "stride": pairs,
        "dilation": pairs,
        "padding": st.tuples(st.integers(0, 1), st.integers(0, 1)),
        "bias": st.booleans(),
    }
)


def with_gradients(module, x):
    outputs = call(module, x := x.clone().requires_grad_())
    tensors = [x, *module.parameters()]
    return outputs, torch.autograd.grad(outputs.sin().sum(), tensors, materialize_grads=True)


def assert_same(fast, module, x):
    torch.testing.assert_close(with_gradients(fast, x), with_gradients(module, x))
    with torch.no_grad():
        torch.testing.assert_close(call(fast, x), call(module, x))


@given(geometries, geometries, st.integers(41, 48), st.booleans(), st.booleans())
def test_any_geometry_gives_the_same_outputs_and_gradients(first, second, side, pooled, in_place):
    module = nn.Sequential(
        *(
            nn.Conv2d(2, 3, **first),
            nn.ReLU(in_place),
            nn.MaxPool2d(2) if pooled else nn.Identity(),
        ),
        *(nn.Conv2d(3, 2, **second), nn.MaxPool2d(2), nn.ReLU(in_place)),
    ).double()
    x = torch.randn(3, 2, side, 47).double()
    fast = pooling_early(module, x)
    assert isinstance(fast, EarlyPooling)
    assert_same(fast, module, x)


def wired(wiring):
    return Wired(wiring, a=nn.Conv2d(1, 2, 3), b=nn.Conv2d(2, 2, 1)).double()


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)
    backward = staticmethod(lambda _, gradient: 3 * gradient)


def skipping(m, x):
    early = m.a(x).relu()
    return F.max_pool2d(early, 2).mean((2, 3)) + early.mean((2, 3))


def viewing(m, x):
    x = F.max_pool2d(F.relu(m.a(x)), (2, 2))
    return x.view(x.size(0), -1)


def ignoring_the_result(m, x):
    (x := m.a(x)).relu_()
    return F.max_pool2d(x, 2)


def frozen_in_forward(m, x):
    with torch.no_grad():
        x = F.max_pool2d(m.a(x), 2)
    return m.b(x.relu())


WIRINGS = {
    "view": (viewing, True),
    "in place": (ignoring_the_result, True),
    "no_grad": (frozen_in_forward, True),
    "pooled twice": (lambda m, x: F.max_pool2d(F.max_pool2d(m.a(x), 2), 2), True),
    "functional": (lambda m, x: F.max_pool2d(F.conv2d(x, weight=m.a.weight), 2, 2), True),
    "skip connection": (skipping, False),
    "overlapping windows": (lambda m, x: F.max_pool2d(m.a(x), 2, 1), False),
    "ceil mode": (lambda m, x: F.max_pool2d(m.a(x), 2, ceil_mode=True), False),
    "tanh between": (lambda m, x: F.max_pool2d(m.a(x).tanh(), 2), False),
    "checkpointed": (
        lambda m, x: checkpoint(lambda y: F.max_pool2d(m.a(y).relu(), 2), x, use_reentrant=False),
        None,
    ),
    "own autograd function": (lambda m, x: Doubled.apply(F.max_pool2d(m.a(x), 2)), False),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_it_is_used_only_where_it_is_right_and_pays(name):
    wiring, used = WIRINGS[name]
    module, x = wired(wiring), torch.randn(4, 1, 11, 9).double()
    fast = pooling_early(module, x)
    assert used in (None, fast is not module)
    assert_same(fast, module, x)


def test_the_discarded_border_is_not_computed():
    seen = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution.default:
                seen.append(args[0].shape[2])
            return func(*args, **kwargs or {})

    pooled = nn.ReLU(), nn.MaxPool2d(2)
    module = nn.Sequential(nn.Conv2d(1, 2, 3), *pooled, nn.Conv2d(2, 2, 3), *pooled)
    with Spy():
        EarlyPooling(module)(torch.randn(2, 1, 28, 28))
    assert seen == [26, 12]  # not 28 and 13


def test_pieces_and_ties_change_nothing(monkeypatch):
    monkeypatch.setattr(deferred, "_CACHED_BYTES", 1000)
    module, x = wired(viewing), (torch.rand(7, 1, 12, 12) > 0.9).double()
    assert_same(EarlyPooling(module), module, x)


def test_forward_still_draws_and_keeps_what_it_likes():
    def wiring(m, x):
        m.kept = m.a(x)
        return F.max_pool2d(m.kept, 2) * random.random()

    module, x = wired(wiring), torch.randn(2, 1, 6, 6).double()
    assert not EarlyPooling(module)(x).equal(EarlyPooling(module)(x))
    torch.testing.assert_close(duplicate(module).kept, module.a(x))


@given(geometries, st.integers(1, 3))
def test_a_stacked_convolution_is_each_members_own(geometry, members):
    layers = [nn.Conv2d(2, 3, **geometry).double() for _ in range(members)]
    x, first = torch.randn(members, 4, 2, 7, 8).double(), layers[0]
    weight = torch.stack([layer.weight for layer in layers])
    bias = torch.stack([layer.bias for layer in layers]) if geometry["bias"] else None
    settings = first.stride, first.padding, first.dilation, 1
    expected = torch.cat([layer(batch) for layer, batch in zip(layers, x, strict=True)])
    torch.testing.assert_close(stacked_conv2d(x.flatten(0, 1), weight, bias, *settings), expected)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, gradient: -gradient)


@pytest.mark.parametrize("detour", [Doubled.apply, Reversed.apply])
def test_a_way_that_no_trial_took_keeps_its_gradient(detour):
    module = wired(lambda m, x: m.b(m.last(F.max_pool2d(m.a(x), 2))))
    module.last, x = torch.tanh, torch.randn(4, 1, 8, 8).double()
    fast = pooling_early(module, x)
    assert isinstance(fast, EarlyPooling)
    module.last = detour
    assert_same(fast, module, x)
