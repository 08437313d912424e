"""Stacked convolutions, recorded steps, stack sizes, and what happens when they fail."""

import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from cases import Wired, flat, mlp, problem, targets
from oracles import relative_error
from torch import nn

import sigmahat as sh
from sigmahat.ensemble import checkpoint, groups, replay, stack_sizes, stacks

SHORT = {"likelihood": "categorical", "l2": 0.01, "steps": 12, "batch_size": 8, "members": 3}


@pytest.fixture
def recordings(monkeypatch):
    """For each stack, whether its step was recorded."""
    made, record = [], replay._Graphs.__call__
    monkeypatch.setattr(replay._Graphs, "__call__", lambda *a: made.append(record(*a)) or made[-1])
    return made


def convolutional():
    pooled = nn.ReLU(), nn.MaxPool2d(2)
    features = nn.Sequential(nn.Conv2d(2, 3, 3), *pooled, nn.Conv2d(3, 4, 3), *pooled)
    return Wired(lambda m, x: m.head(m.body(x).view(len(x), -1)), body=features, head=mlp())


def images():
    return torch.randn(30, 2, 13, 12), targets("categorical", 30)


def regression(likelihood):
    return lambda: problem(likelihood)[1:]


CASES = {
    "convolutional": (convolutional, images, {"resample": True}),
    "fgsm and clip": (convolutional, images, {"fgsm": 0.1, "clip": 0.1}),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm2d(2), convolutional()), images, {}),
    "running noise": (partial(mlp, 2), regression("gaussian"), {"likelihood": "gaussian"}),
    "given noise": (
        partial(mlp, 2),
        regression("gaussian"),
        {"likelihood": "gaussian", "noise": 2},
    ),
    "beta": (
        partial(mlp, 4),
        regression("heteroscedastic"),
        {"likelihood": "heteroscedastic", "beta": 0.5},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_recorded_stack_trains_what_one_network_on_a_cpu_trains(recordings, name, gpu):
    make, make_data, settings = CASES[name]
    fit = partial(sh.Ensemble.fit, lambda: make().double(), make_data(), **SHORT | settings)
    pack, solo = fit(device=gpu), fit(device="cpu", members=range(2, 3))
    assert [*map(bool, recordings)] == [True] * (1 + pack.noise_inferred)
    assert relative_error(flat(pack.networks[2]), flat(solo.networks[0])) < 1e-7
    assert pack.history[12][2] == pytest.approx(solo.history[12][0])


def test_a_recorded_fit_resumes_to_the_same_weights(recordings, monkeypatch, tmp_path, gpu):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)
    settings = SHORT | {"steps": 110, "likelihood": "gaussian", "checkpoint": tmp_path / "part"}
    fit = partial(sh.Ensemble.fit, partial(mlp, 2), problem("gaussian")[1:], **settings)
    with pytest.raises(ZeroDivisionError):
        fit(device=gpu, on_progress=lambda *_: 1 / 0)
    resumed, unbroken = fit(device=gpu), fit(device=gpu)
    assert [*map(bool, recordings)] == [True] * 6  # each fit, and the pilots for its noise
    assert flat(resumed.networks[1]).equal(flat(unbroken.networks[1]))


def test_convolutions_are_stacked_as_products_and_pool_early():
    stacker = stacks.fastest_stacker([convolutional(), convolutional()], images()[0])
    assert (stacker.func, stacker.keywords) == (stacks.layerwise, {"early_pooling": True})


@pytest.mark.parametrize(
    ("work", "repeats"),
    [
        (lambda x: x.add_(1), True),
        (lambda x: x.add_(random.random()), False),
        (lambda x: x.sum().item(), False),
        (lambda x: x[x > 0], False),
        (lambda x: x + x.new_tensor([1, 2]), False),
        (lambda x: x.to("meta"), False),
    ],
)
def test_a_step_that_a_graph_would_get_wrong_is_not_recorded(work, repeats):
    x = torch.ones(2)
    assert replay.repeats_itself(partial(work, x)) == repeats


def test_a_count_that_forward_keeps_is_each_members_own():
    def counting(m, x):
        m.calls += 1
        return m.body(x) * (m.calls > 1000 or 2)

    pair = [Wired(counting, body=mlp(), calls=0) for _ in range(2)]
    assert stacks.fastest_stacker(pair, torch.randn(5, 4)) is None


@pytest.mark.parametrize("draw", [random.random, np.random.random])
def test_a_draw_in_python_is_each_members_own(draw):
    pair = [Wired(lambda m, x: m.body(x) * (draw() > 1e-9), body=mlp()) for _ in range(2)]
    assert stacks.fastest_stacker(pair, torch.randn(5, 4)) is None


def test_stacks_grow_with_the_memory_and_shrink_with_the_batch(monkeypatch):
    def size(gigabytes, rows):
        monkeypatch.setattr(stack_sizes, "gpu_memory", lambda _: gigabytes * 2**30)
        return stack_sizes.stack_size(nn.Conv2d(4, 4, 5), stacks.layerwise, images[:rows])

    images = torch.zeros(100, 4, 36, 36)
    patches = 100 * 32 * 32 * 100 * 4  # the bytes that one member's backward pass needs
    assert 2**30 / 20 < size(1, 100) * patches < 2**30 / 4
    assert size(16, 100) == pytest.approx(16 * size(1, 100), rel=0.2)
    assert size(16, 50) == pytest.approx(2 * size(16, 100), rel=0.05)


def _trains_as_on_a_cpu(gpu, make=mlp):
    fit = partial(sh.Ensemble.fit, lambda: make().double(), problem()[1:], **SHORT | {"members": 4})
    pairs = zip(fit(device=gpu).networks, fit(device="cpu").networks, strict=True)
    assert all(relative_error(flat(got), flat(expected)) < 1e-7 for got, expected in pairs)


def test_training_goes_on_after_a_failed_capture(gpu, recordings):
    def waits_in_a_capture(m, x):
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            torch.ones(1, device=x.device).item()
        return m.body(x)

    with pytest.warns(UserWarning, match="without a CUDA graph.*SIGMAHAT_CUDA_GRAPHS=0"):
        _trains_as_on_a_cpu(gpu, lambda: Wired(waits_in_a_capture, body=mlp()))
    assert recordings == [None]
    assert torch.rand(2, device=gpu).isfinite().all()


def test_a_step_that_waits_for_the_gpu_is_not_captured(gpu, recordings):
    def inverting(m, x):
        return m.body(x @ torch.linalg.inv(2 * torch.eye(4, dtype=x.dtype, device=x.device)))

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*CUDA graph")
        _trains_as_on_a_cpu(gpu, lambda: Wired(inverting, body=mlp()))
    assert recordings == [None]


def test_graphs_can_be_switched_off(gpu, recordings, monkeypatch):
    monkeypatch.setenv("SIGMAHAT_CUDA_GRAPHS", "0")
    _trains_as_on_a_cpu(gpu)
    assert not recordings


@pytest.mark.parametrize(
    ("error", "sizes"), [(torch.OutOfMemoryError, [4, 2, 2]), (RuntimeError, [4])]
)
def test_a_stack_that_fails_gives_way_to_smaller_ones_or_none(gpu, monkeypatch, error, sizes):
    tried, stepper = [], groups.Stacked._stepper

    def failing(stack):
        tried.append(len(stack.members))
        step = stepper(stack)
        if len(stack.members) > 2:
            step()  # which must leave no trace
            raise error("CUDA gave up.\nFor debugging consider this.")
        return step

    monkeypatch.setattr(groups.Stacked, "_stepper", failing)
    with pytest.warns(UserWarning, match="starts again with . at a time.*CUDA gave up.$"):
        _trains_as_on_a_cpu(gpu)
    assert tried == sizes
