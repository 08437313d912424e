"""Stacked convolutions, recorded steps and stack sizes. Without a GPU, a list of the operations
with their tensors and numbers frozen stands in for a CUDA graph."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from cases import Wired, flat, mlp, problem, targets
from oracles import Oracle, relative_error
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import sigmahat as sh
from sigmahat.ensemble import checkpoint, replay, stack_sizes, stacks

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))
SHORT = {"likelihood": "categorical", "l2": 0.01, "steps": 12, "batch_size": 8, "members": 3}


class Frozen(TorchDispatchMode):
    def __init__(self, step):
        super().__init__()
        self.operations, self.replays = [], 0
        with self:
            step()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.namespace == "aten":
            self.operations.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def __call__(self):
        fresh, self.replays = {}, self.replays + 1

        def latest(tensor):
            return fresh.get(id(tensor), tensor)

        for func, *arguments, result in self.operations:
            args, kwargs = tree_map_only(torch.Tensor, latest, arguments)
            new = tree_leaves(func(*args, **kwargs))
            fresh.update(zip(map(id, tree_leaves(result)), new, strict=True))


@pytest.fixture
def recordings(monkeypatch):
    """Makes a CPU stack and record as a GPU does; lists the steps that were recorded on either."""
    made, real = [], replay.recorder_for

    def recorder_for(device):
        def stand_in(step):
            return Frozen(step) if replay.repeats_itself(step, device) else None

        return lambda step: made.append((real(device) or stand_in)(step)) or made[-1]

    monkeypatch.setattr(replay, "recorder_for", recorder_for)
    monkeypatch.setattr(stack_sizes, "gpu_memory", lambda _: 2**30)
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


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("name", CASES)
def test_a_recorded_stack_trains_what_one_network_on_a_cpu_trains(recordings, name, device):
    make, make_data, settings = CASES[name]
    fit = partial(sh.Ensemble.fit, lambda: make().double(), make_data(), **SHORT | settings)
    pack, solo = fit(device=device), fit(device="cpu", members=range(2, 3))
    pilots = pack.noise_inferred * (1 if device == "cuda" else 2)  # on a CPU, the solo fit's too
    assert [*map(bool, recordings)] == [True] * (1 + pilots)
    assert device == "cuda" or recordings[0].replays == SHORT["steps"]
    assert relative_error(flat(pack.networks[2]), flat(solo.networks[0])) < 1e-7
    assert pack.history[12][2] == pytest.approx(solo.history[12][0])


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_recorded_fit_resumes_to_the_same_weights(recordings, monkeypatch, tmp_path, device):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)
    settings = SHORT | {"steps": 110, "likelihood": "gaussian", "checkpoint": tmp_path / "part"}
    fit = partial(sh.Ensemble.fit, partial(mlp, 2), problem("gaussian")[1:], **settings)
    with pytest.raises(ZeroDivisionError):
        fit(device=device, on_progress=lambda *_: 1 / 0)
    resumed, unbroken = fit(device=device), fit(device=device)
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
    assert replay.repeats_itself(partial(work, x), x.device) == repeats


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


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("estimator", ["opg", "ggn", "hessian", "sandwich", "jackknife"])
def test_delta_on_the_device_agrees_with_the_oracle(estimator, device):
    model, (x, y) = convolutional().double(), images()
    expected = Oracle(model, x, y, "categorical", 5.0).std(x[:4], estimator, 20)
    settings = {"likelihood": "categorical", "l2": 5.0, "estimator": estimator, "rank": 20}
    delta = sh.Delta.fit(model.to(device), (x, y), **settings)
    assert relative_error(delta.predict(x[:4]).epistemic_std, expected) < 1e-3
