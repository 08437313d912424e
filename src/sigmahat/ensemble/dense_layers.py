"""The layers of a plain multilayer perceptron, stacked, with their backward passes written out.

Values are [members, batch, features], and each product is the one that autograd would take. So the
rounding, which training amplifies, is the same too.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sigmahat.core.inputs import Inputs
from sigmahat.core.torch_internals import (
    children_of,
    has_global_hooks,
    later_hooks_of,
    pre_hooks_of,
)
from sigmahat.ensemble.input_dropout import InputDropout
from sigmahat.ensemble.stacks import State

_aten = torch.ops.aten
# The function, and the gradient by its input from (that by its output, its input, its output).
_ACTIVATIONS: dict[type, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    # torch's own rule for ReLU takes a branch for each value, and six times as long.
    nn.ReLU: (torch.relu_, lambda g, _, y: g.mul_(y.sign())),
    nn.Tanh: (torch.tanh_, lambda g, _, y: _aten.tanh_backward(g, y)),
    nn.Sigmoid: (torch.sigmoid_, lambda g, _, y: _aten.sigmoid_backward(g, y)),
    nn.SiLU: (nn.functional.silu, lambda g, x, _: _aten.silu_backward(g, x)),
    nn.GELU: (nn.functional.gelu, lambda g, x, _: _aten.gelu_backward(g, x)),
}


class Spec(NamedTuple):
    """What a layer does, apart from the values of its weights."""

    kind: type
    name: str = ""
    shape: tuple[int, ...] = ()
    rate: float = 0.0


def perceptron_layers(network: nn.Module, inputs: Inputs) -> list[Spec] | None:
    """The layers in order, if torch's own classes alone decide what the network computes."""
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point() or inputs.ndim < 2:
        return None
    if has_global_hooks():
        return None
    specs, is_flat = list[Spec](), inputs.ndim == 2
    for spec in _specs(network, ""):
        if spec is None or (spec.kind is nn.Linear and not is_flat):
            return None
        # An activation overwrites its input, which only a dense layer has no more use for.
        if spec.kind in _ACTIVATIONS and not (specs and specs[-1].kind is nn.Linear):
            return None
        is_flat |= spec.kind is nn.Flatten
        specs += [] if spec.kind is nn.Flatten else [spec]
    # Tied, frozen, missing or further tensors would each need a rule of their own.
    own = {s.name + part for s in specs if s.kind is nn.Linear for part in ("weight", "bias")}
    trained = {name for name, weight in network.named_parameters() if weight.requires_grad}
    return specs if own == trained and not list(network.buffers()) else None


def _specs(layer: Any, prefix: str) -> Iterator[Spec | None]:
    kind = type(layer)
    if "forward" in vars(layer) or any(later_hooks_of(layer)):
        yield None
    for hook in pre_hooks_of(layer).values():
        yield Spec(nn.Dropout, rate=hook.rate) if type(hook) is InputDropout else None
    if kind is nn.Sequential:
        for name, child in children_of(layer).items():
            yield from _specs(child, f"{prefix}{name}.")
    elif kind is nn.Linear:
        yield Spec(kind, prefix, tuple(layer.weight.shape))
    elif kind is nn.Dropout:
        yield Spec(kind, rate=layer.p) if layer.training else None
    elif kind is nn.Flatten:
        yield Spec(kind) if (layer.start_dim, layer.end_dim) == (1, -1) else None
    elif kind in _ACTIVATIONS:
        yield Spec(kind) if getattr(layer, "approximate", "none") == "none" else None
    elif kind is not nn.Identity:
        yield None


class Dense:
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        weight.grad = self._weight_gradient = torch.zeros_like(weight)
        bias.grad = self._bias_gradient = torch.zeros_like(bias)
        self._weight, self._bias = weight.detach(), bias.detach()[:, None]
        self._transposed = self._weight.mT

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        return self._bias.baddbmm(inputs, self._transposed)

    def backward(self, gradient: Tensor) -> Tensor:
        return gradient.bmm(self._weight)

    def note_gradient(self, gradient: Tensor, adding: bool) -> None:
        """Set that of the weights, or add to it."""
        by_weight = self._inputs.mT.bmm(gradient).mT
        if adding:
            self._weight_gradient += by_weight
            self._bias_gradient += gradient.sum(1)
        else:
            self._weight_gradient.copy_(by_weight)
            torch.sum(gradient, 1, out=self._bias_gradient)


class Activation:
    def __init__(self, kind: type) -> None:
        self._function, self._derivative = _ACTIVATIONS[kind]

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs, self._outputs = inputs, self._function(inputs)
        return self._outputs

    def backward(self, gradient: Tensor) -> Tensor:
        return self._derivative(gradient, self._inputs, self._outputs)


class Dropout:
    def __init__(self, rate: float) -> None:
        self._rate = rate

    def forward(self, inputs: Tensor) -> Tensor:
        self._mask = torch.dropout(torch.ones_like(inputs), self._rate, True)
        return inputs * self._mask

    def backward(self, gradient: Tensor) -> Tensor:
        return gradient.mul_(self._mask)


def stacked_layer(spec: Spec, state: State) -> Dense | Activation | Dropout:
    if spec.kind is nn.Linear:
        return Dense(state[f"{spec.name}weight"], state[f"{spec.name}bias"])
    return Dropout(spec.rate) if spec.kind is nn.Dropout else Activation(spec.kind)
