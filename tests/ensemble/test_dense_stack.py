"""Perceptrons train without autograd, to the weights that autograd would give them."""

from functools import partial

import pytest
import torch
from cases import WIDTHS, Wired, flat, mlp, targets
from oracles import relative_error
from torch import nn

import sigmahat as sh
from sigmahat.ensemble import groups
from sigmahat.ensemble.dense_layers import perceptron_layers
from sigmahat.evaluate.dropout import with_dropout


def perceptron(width, first, second):
    body = nn.Sequential(nn.Linear(6, 5), first(), nn.Linear(5, 4), second())
    return nn.Sequential(nn.Flatten(), body, nn.Identity(), nn.Linear(4, width)).double()


HETERO = {"likelihood": "heteroscedastic"}
CASES = {
    "categorical": (nn.ReLU, nn.GELU, {"likelihood": "categorical", "resample": True}),
    "bernoulli": (nn.Sigmoid, nn.SiLU, {"likelihood": "bernoulli", "clip": 0.1}),
    "running noise": (nn.Tanh, nn.ReLU, {"likelihood": "gaussian", "fgsm": True}),
    "softplus": (nn.ReLU, nn.ReLU, HETERO | {"fgsm": [0.1, 0.2, 0, 0.4, 0.5, 0.6]}),
    "beta": (nn.ReLU, nn.Tanh, HETERO | {"beta": 0.5, "variance": "log_std"}),
    "clamped": (nn.ReLU, nn.Tanh, HETERO | {"variance": "variance"}),
    "dropout": (nn.ReLU, nn.Dropout, {"likelihood": "categorical", "fgsm": 0.1}),
    "dropout by hooks": (nn.ReLU, nn.ReLU, HETERO),
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_what_autograd_trains(monkeypatch, name):
    first, second, settings = CASES[name]
    make = partial(perceptron, WIDTHS[settings["likelihood"]], first, second)
    make = with_dropout(make) if "hooks" in name else make
    data = torch.randn(40, 2, 3), targets(settings["likelihood"], 40)
    short = {"l2": 0.01, "steps": 20, "batch_size": 16, "members": 2, "device": "cpu"}
    assert perceptron_layers(make(), data[0])
    quick = sh.Ensemble.fit(make, data, **short | settings)
    monkeypatch.setattr(groups, "perceptron_layers", lambda *_: None)
    plain = sh.Ensemble.fit(make, data, **short | settings)
    assert relative_error(*(flat(nn.ModuleList(fit.networks)) for fit in (quick, plain))) < 1e-9
    assert quick.history[20] == pytest.approx(plain.history[20])


@pytest.mark.parametrize("likelihood", ["categorical", "heteroscedastic"])
def test_it_rounds_as_autograd_does(monkeypatch, likelihood):
    """Training amplifies rounding, so another order of operations would change a study's tables."""

    def make():
        return perceptron(WIDTHS[likelihood], nn.ReLU, nn.ReLU).float()

    data = torch.randn(200, 2, 3), targets(likelihood, 200)
    short = {"likelihood": likelihood, "l2": 0.01, "steps": 30, "members": 3, "device": "cpu"}
    quick = sh.Ensemble.fit(make, data, **short)
    monkeypatch.setattr(groups, "perceptron_layers", lambda *_: None)
    plain = sh.Ensemble.fit(make, data, **short)
    assert flat(nn.ModuleList(quick.networks)).equal(flat(nn.ModuleList(plain.networks)))


def hooked(register):
    model = mlp()
    getattr(model[0], register)(lambda *_: None)
    return model


def used_twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.ReLU(), layer)


OTHERS = {
    "own forward": lambda: Wired(lambda m, x: 2 * m.body(x), body=mlp()),
    "hook": partial(hooked, "register_forward_hook"),
    "pre-hook": partial(hooked, "register_forward_pre_hook"),
    "backward hook": partial(hooked, "register_full_backward_hook"),
    "used twice": used_twice,
    "frozen": lambda: nn.Sequential(nn.Linear(4, 4).requires_grad_(False), mlp()),
    "no bias": lambda: nn.Linear(4, 3, bias=False),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    "two activations": lambda: nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.ReLU()),
    "approximate": lambda: nn.Sequential(nn.Linear(4, 3), nn.GELU("tanh")),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_network_is_left_to_autograd(name):
    assert perceptron_layers(OTHERS[name](), torch.randn(5, 4)) is None


def test_a_dense_layer_over_sequences_is_left_to_autograd():
    assert perceptron_layers(nn.Sequential(mlp(), nn.Flatten()), torch.randn(5, 2, 4)) is None
