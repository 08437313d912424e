"""Triton's kernels against torch's convolution in float64: on a GPU, or in Triton's interpreter."""

from functools import partial

import pytest
import torch
from cases import flat
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import relative_error
from torch import nn
from torch.nn import functional

import sigmahat as sh
from sigmahat.core import fused_convolution
from sigmahat.core.fused_convolution import fused_conv2d
from sigmahat.ensemble import groups, stack_sizes, stacks

interpreter = pytest.importorskip("triton.runtime.interpreter")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MEMBERS = 2


@pytest.fixture(autouse=True, scope="module")
def _interpreter_multiplies_bfloat16():
    """As it is, it would multiply their bits as integers."""
    dot, float32 = interpreter.InterpreterBuilder.create_dot, interpreter.tl.float32

    def widened(builder, a, b, *rest):
        return dot(builder, builder.cast_impl(a, float32), builder.cast_impl(b, float32), *rest)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(interpreter.InterpreterBuilder, "create_dot", widened)
        yield


def plain(images, weight, bias, *settings, pooled, rectified):
    members = zip(images.chunk(MEMBERS), weight, bias, strict=True)
    result = torch.cat([functional.conv2d(*each, *settings) for each in members])
    result = functional.max_pool2d(result, 2) if pooled else result
    return result.relu() if rectified else result


def agrees(images, filters, stride=(1, 1), padding=(0, 0), dilation=(1, 1), **after):
    torch.manual_seed(0)
    (batch, inputs, *sides), (outputs, *size) = images, filters
    shapes = (
        (MEMBERS * batch, inputs, *sides),
        (MEMBERS, outputs, inputs, *size),
        (MEMBERS, outputs),
    )
    drawn, found = [torch.randn(shape) for shape in shapes], []
    for convolve, where in ((fused_conv2d, DEVICE), (plain, torch.float64)):
        leaves = [each.to(where, copy=True).requires_grad_() for each in drawn]
        result = convolve(*leaves, stride, padding, dilation, 1, **after)
        direction = torch.arange(result.numel()).cos().view(result.shape).to(result)
        found.append([result, *torch.autograd.grad(result, leaves, direction)])
    for got, right in zip(*found, strict=True):
        assert got.shape == right.shape
        assert (got.cpu() - right).norm() <= 1e-4 * right.norm()  # TF32 would be off by 4e-4


@pytest.mark.parametrize(
    ("images", "filters", "pooled"),
    [
        ((1, 1, 26, 26), (32, 3, 3), False),  # more cells than one program sums
        ((2, 32, 9, 8), (64, 3, 3), True),
        ((2, 72, 4, 4), (70, 2, 1), False),  # more channels than a tile has
    ],
)
def test_layers_of_the_usual_sizes(images, filters, pooled):
    agrees(images, filters, pooled=pooled, rectified=True)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=6)  # a GPU compiles for each
@given(
    channels=st.tuples(st.sampled_from([3, 8]), st.integers(1, 9)),
    sides=pairs(8, 11),
    size=pairs(1, 3),
    stride=pairs(1, 3),
    padding=pairs(0, 2),
    dilation=pairs(1, 2),
    pooled=st.booleans(),
    rectified=st.booleans(),
)
def test_any_geometry(channels, sides, size, **rest):
    agrees((2, channels[0], *sides), (channels[1], *size), **rest)


def _summing(images):
    ones = images.new_ones(1, 1, 1, 1, 1)
    return fused_conv2d(images, ones, None, (1, 1), (0, 0), (1, 1), 1, True, True)


def test_one_of_equal_pixels_gets_the_gradient():
    images = torch.ones(1, 1, 2, 2, device=DEVICE, requires_grad=True)
    _summing(images).sum().backward()
    assert images.grad.flatten().tolist() == [1, 0, 0, 0]


def test_nan_shows_through_pooling_and_relu():
    images = torch.eye(4, device=DEVICE).view(4, 1, 2, 2)
    assert _summing(images.masked_fill(images > 0, torch.nan)).isnan().all()


def network():
    features = nn.Conv2d(2, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 2, bias=False)
    return nn.Sequential(*features, nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))


@pytest.fixture
def fit(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(stacks, "can_fuse", lambda _: True)
        monkeypatch.setattr(stack_sizes, "gpu_memory", lambda _: 2**30)
    data = torch.randn(12, 2, 9, 8), torch.randint(3, (12,))
    short = {"likelihood": "categorical", "l2": 0.01, "steps": 3, "batch_size": 4, "members": 2}
    return partial(sh.Ensemble.fit, network, data, device=DEVICE, **short)


def test_only_a_long_training_is_fused_and_it_gives_the_same_networks(fit, monkeypatch):
    launched, launch = set(), fused_convolution._launch
    monkeypatch.setattr(
        fused_convolution, "_launch", lambda *a, **k: launched.add(a[0]) or launch(*a, **k)
    )
    expected = fit()
    assert not launched
    monkeypatch.setattr(groups, "WORTH_COMPILING", 6)
    for got, right in zip(fit().networks, expected.networks, strict=True):
        assert 0 < relative_error(flat(got), flat(right)) < 1e-4
    assert launched == {"halve", "forward", "by_images", "by_weights"}


def test_kernels_that_fail_give_way_to_plain_products(fit, monkeypatch):
    expected = fit()
    monkeypatch.setattr(groups, "WORTH_COMPILING", 0)
    monkeypatch.setattr(fused_convolution, "_launch", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="without Triton's kernels"):
        assert flat(fit().networks[1]).equal(flat(expected.networks[1]))
