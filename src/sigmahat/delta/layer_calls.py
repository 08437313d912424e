"""One call of a layer, and its derivatives by its weights for each example."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn import functional

from sigmahat.delta.rows import Block, Dense, Outer, in_row_order

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_NORMALISATIONS = (
    *(functional.batch_norm, functional.layer_norm),
    *(functional.group_norm, functional.rms_norm),
)
LAYERS = {
    *(*_CONVOLUTIONS, functional.conv_transpose1d, functional.conv_transpose2d),
    *(*_NORMALISATIONS, functional.linear, functional.embedding, functional.prelu),
}
"""Functions that treat each example of their first argument separately."""
_FEW_CHANNELS = 3


def spread(weight: Tensor, count: int, axes: int) -> Tensor:
    """The layer that gives each example its own view of a weight, as broadcasting would."""
    shape = (1,) * (axes - weight.ndim) + weight.shape
    return weight.expand(count, *shape[1:])


def is_plain_convolution(function: Any, args: Sequence[Any]) -> bool:
    """Called on a batch as `nn.Conv` layers call it, with one number per axis for each setting."""
    if function not in _CONVOLUTIONS or len(args) != 7 or args[0].ndim != args[1].ndim:
        return False
    return all(isinstance(each, tuple) and len(each) == args[1].ndim - 2 for each in args[3:6])


@dataclass
class LayerCall:
    function: Callable[..., Tensor]
    arguments: dict[int | str, Any]
    """By position or keyword."""
    weights: dict[int | str, int]
    """For the arguments that are trainable weights, their number among all such."""
    output: GradientEdge
    """Stays on this layer's result even if the model goes on to change that in place."""

    @property
    def inputs(self) -> Tensor:
        return self.arguments[0].detach()

    @property
    def positional(self) -> list[Any]:
        return [value for key, value in self.arguments.items() if isinstance(key, int)]

    @property
    def groups(self) -> int:
        """How many products of patches with a part of the weight the layer is, if it is such."""
        if is_plain_convolution(self.function, self.positional):
            return self.positional[6]
        return int(self.function is functional.linear)

    def by_position(self, values: Tensor) -> Tensor:
        """A product's input or output as [n, positions…, channels]."""
        return values if self.function is functional.linear else values.movedim(1, -1)

    def blocks(self, gradients: Sequence[Tensor], shared: set[int]) -> dict[range, Block]:
        """The derivatives by the weights with these numbers, given the output's gradient for each
        direction. `shared` weights are also used elsewhere, and get blocks of their own."""
        if self.groups != 1:
            slots = self.weights.items()
            return {range(n, n + 1): Dense(self.dense(slot, gradients)) for slot, n in slots}
        weight = self.weights.get(1, self.weights.get("weight"))
        bias = self.weights.get(2, self.weights.get("bias"))
        blocks: dict[range, Block] = {}
        together = weight is not None and bias == weight + 1 and not {weight, bias} & shared
        if weight is not None:
            blocks[range(weight, weight + 1 + together)] = self._product(gradients, together)
        if bias is not None and not together:
            blocks[range(bias, bias + 1)] = Dense(self._summed(gradients))
        return blocks

    def dense(self, slot: int | str, gradients: Sequence[Tensor]) -> Tensor:
        """The derivatives by one weight [R, n, size], by a rule that takes no patches."""
        weight = self.arguments[slot]
        if self.function is spread:
            values = torch.stack(list(gradients)).view(len(gradients), -1, *weight.shape)
        elif self.groups and slot in (2, "bias"):
            return self._summed(gradients)
        elif self.function in _NORMALISATIONS and slot in ("weight", "bias"):
            values = self._of_normalisation(slot, gradients)
        else:
            values = self._by_autograd(slot, gradients)
        return in_row_order(values, 2).reshape(*values.shape[:2], -1)

    def flattened(self, gradient: Tensor) -> Tensor:
        """A product's output gradient as [n, positions, outputs]."""
        gradient = self.by_position(gradient)
        return gradient.reshape(len(gradient), -1, gradient.shape[-1])

    def _summed(self, gradients: Sequence[Tensor]) -> Tensor:
        return torch.stack([self.flattened(each).sum(1) for each in gradients])

    def _product(self, gradients: Sequence[Tensor], with_bias: bool) -> Block:
        gradients = list(map(self.flattened, gradients))
        patches = self._patches(with_bias)
        count, positions, size = patches.shape
        if positions == 1:
            return Outer(patches.transpose(0, 1), torch.stack(list(gradients))[:, :, 0])
        values = patches.new_empty(len(gradients), count, size, gradients[0].shape[2])
        for gradient, result in zip(gradients, values, strict=True):
            torch.bmm(patches.mT, gradient, out=result)
        return Dense(values.flatten(2))

    def _patches(self, with_bias: bool) -> Tensor:
        """What the weight multiplies, and then a one for the bias: [n, positions, size]."""
        windows, axes = self.windows(self.by_position(self.inputs))
        count, positions, size = len(windows), windows.shape[1:-axes], windows.shape[-axes:]
        if axes > 1 and size[-1] <= _FEW_CHANNELS:  # then copying along an image's rows is faster
            patches = windows.new_empty(count, size.numel() + with_bias, positions.numel()).mT
        else:
            patches = windows.new_empty(count, positions.numel(), size.numel() + with_bias)
        patches[..., : size.numel()].view(windows.shape).copy_(windows)
        patches[..., size.numel() :] = 1
        return patches

    def windows(self, windows: Tensor) -> tuple[Tensor, int]:
        """A view [n, positions…, patch…] of an input `by_position`, and a patch's count of axes."""
        if self.function is functional.linear:
            return windows, 1
        _, weight, _, stride, padding, dilation, _ = self.positional
        if any(padding):
            windows = functional.pad(windows, (0, 0, *(p for p in padding[::-1] for _ in "lr")))
        for axis, size in enumerate(weight.shape[2:]):
            extent = (size - 1) * dilation[axis] + 1
            windows = windows.unfold(axis + 1, extent, stride[axis])[..., :: dilation[axis]]
        return windows.movedim(weight.ndim - 1, -1), weight.ndim - 1

    def _of_normalisation(self, slot: int | str, gradients: Sequence[Tensor]) -> Tensor:
        shape, terms = self.arguments[slot].shape, iter(gradients)
        if slot == "weight":
            bare = {name: None for name in ("weight", "bias") if name in self.arguments}
            normalised = self._called({0: self.inputs, **bare})
            terms = (gradient * normalised for gradient in gradients)
        if self.function in (functional.batch_norm, functional.group_norm):
            terms = (term.movedim(1, -1) for term in terms)
        return torch.stack([term.reshape(len(term), -1, *shape).sum(1) for term in terms])

    def _by_autograd(self, slot: int | str, gradients: Sequence[Tensor]) -> Tensor:
        def paired(weight: Tensor, example: Tensor, gradient: Tensor) -> Tensor:
            return (self._called({0: example[None], slot: weight}) * gradient).sum()

        derivative = torch.vmap(torch.func.grad(paired), in_dims=(None, 0, 0))
        weight = self.arguments[slot].detach()
        return torch.stack([derivative(weight, self.inputs, each) for each in gradients])

    def _called(self, changes: Mapping[Any, Any]) -> Tensor:
        detached = {slot: self.arguments[slot].detach() for slot in self.weights}
        arguments = {**self.arguments, **detached, **changes}
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        kwargs.pop("max_norm", None)  # the forward pass has shortened these rows already
        return self.function(*args, **kwargs)
