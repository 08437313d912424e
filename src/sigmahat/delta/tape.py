"""The fast path to per-example derivatives: one forward pass, one backward pass per direction.

A layer's derivative by its weights follows from its input and its output's gradient, and an
ordinary backward pass over a batch yields the latter for every example. The tape watches each
torch call that touches a trainable weight, so a use that it has no rule for can't go unnoticed.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sigmahat.delta.rows import Block, Dense, Outer, Rows, in_row_order

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_FEW_CHANNELS = 3
# Functions that treat each example of their first argument separately.
_LAYERS = {
    *_CONVOLUTIONS,
    *(functional.linear, functional.embedding, functional.prelu, functional.rms_norm),
    *(functional.batch_norm, functional.layer_norm, functional.group_norm),
    *(functional.conv_transpose1d, functional.conv_transpose2d),
}


class UnsupportedError(Exception):
    """The model uses its weights in a way that the tape has no rule for."""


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
    def is_product(self) -> bool:
        """Whether the layer just multiplies patches of its input by its weight."""
        if self.function is functional.linear:
            return True
        return is_plain_convolution(self.function, self.positional) and self.positional[6] == 1

    def blocks(self, gradients: Sequence[Tensor], shared: set[int]) -> dict[range, Block]:
        """The derivatives by the weights with these numbers, given the output's gradient for each
        direction. `shared` weights are also used elsewhere, and get blocks of their own."""
        if not self.is_product:
            slots = self.weights.items()
            return {range(n, n + 1): self._by_autograd(slot, gradients) for slot, n in slots}
        if self.function is not functional.linear:
            gradients = [gradient.movedim(1, -1) for gradient in gradients]
        gradients = [each.reshape(len(each), -1, each.shape[-1]) for each in gradients]
        weight = self.weights.get(1, self.weights.get("weight"))
        bias = self.weights.get(2, self.weights.get("bias"))
        blocks: dict[range, Block] = {}
        together = weight is not None and bias == weight + 1 and not {weight, bias} & shared
        if weight is not None:
            blocks[range(weight, weight + 1 + together)] = self._product(gradients, together)
        if bias is not None and not together:
            blocks[range(bias, bias + 1)] = Dense(torch.stack([each.sum(1) for each in gradients]))
        return blocks

    def _product(self, gradients: Sequence[Tensor], with_bias: bool) -> Block:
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
        windows, axes = self._windows()
        count, positions, size = len(windows), windows.shape[1:-axes], windows.shape[-axes:]
        if axes > 1 and size[-1] <= _FEW_CHANNELS:  # then copying along an image's rows is faster
            patches = windows.new_empty(count, size.numel() + with_bias, positions.numel()).mT
        else:
            patches = windows.new_empty(count, positions.numel(), size.numel() + with_bias)
        patches[..., : size.numel()].view(windows.shape).copy_(windows)
        patches[..., size.numel() :] = 1
        return patches

    def _windows(self) -> tuple[Tensor, int]:
        """A view [n, positions…, patch…] of the input, and how many axes a patch has."""
        if self.function is functional.linear:
            return self.inputs, 1
        _, weight, _, stride, padding, dilation, _ = self.positional
        windows = self.inputs.movedim(1, -1)
        if any(padding):
            windows = functional.pad(windows, (0, 0, *(p for p in padding[::-1] for _ in "lr")))
        for axis, size in enumerate(weight.shape[2:]):
            extent = (size - 1) * dilation[axis] + 1
            windows = windows.unfold(axis + 1, extent, stride[axis])[..., :: dilation[axis]]
        return windows.movedim(weight.ndim - 1, -1), weight.ndim - 1

    def _by_autograd(self, slot: int | str, gradients: Sequence[Tensor]) -> Dense:
        def paired(weight: Tensor, example: Tensor, gradient: Tensor) -> Tensor:
            arguments = self.arguments | {0: example[None], slot: weight}
            args = [value for key, value in arguments.items() if isinstance(key, int)]
            kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
            kwargs.pop("max_norm", None)  # the forward pass has shortened these rows already
            return (self.function(*args, **kwargs) * gradient).sum()

        derivative = torch.vmap(torch.func.grad(paired), in_dims=(None, 0, 0))
        values = [derivative(self.arguments[slot].detach(), self.inputs, g) for g in gradients]
        return Dense(
            in_row_order(torch.stack(values), 2).reshape(len(values), len(self.inputs), -1)
        )


class Tape(TorchFunctionMode):
    """Run the forward pass inside `with Tape(…)`, then ask for `rows`."""

    def __init__(self, weights: Sequence[Tensor], count: int) -> None:
        super().__init__()
        self._weights, self._count = weights, count
        self._numbers = {id(weight): number for number, weight in enumerate(weights)}
        self.calls: list[LayerCall] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        arguments: dict[int | str, Any] = dict([*enumerate(args), *(kwargs or {}).items()])
        if not any(id(item) in self._numbers for item in _items(arguments.values())):
            return result
        if not any(isinstance(item, Tensor) and item.requires_grad for item in _items([result])):
            return result  # a look at the weight's shape, say
        weights = {k: self._numbers[id(v)] for k, v in arguments.items() if id(v) in self._numbers}
        if func not in _LAYERS or 0 in weights or not args or len(args[0]) != self._count:
            raise UnsupportedError(func)
        if result._base is not None:  # changing a view in place would route around its edge
            result = result.clone()
        self.calls.append(LayerCall(func, arguments, weights, get_gradient_edge(result)))
        return result

    def rows(self, outputs: Tensor, directions: Tensor) -> Rows:
        edges = [call.output for call in self.calls]
        if not edges:
            raise UnsupportedError("no weight was seen")
        passes = [
            torch.autograd.grad(outputs, edges, direction, retain_graph=True, allow_unused=True)
            for direction in directions
        ]
        uses = Counter(number for call in self.calls for number in call.weights.values())
        shared = {number for number, count in uses.items() if count > 1}
        blocks: dict[range, Block] = {}
        with torch.no_grad():
            for call, gradients in zip(self.calls, zip(*passes, strict=True), strict=True):
                found = {} if gradients[0] is None else call.blocks(gradients, shared)
                for numbers, block in found.items():
                    tied = blocks.get(numbers)
                    blocks[numbers] = Dense(tied.dense() + block.dense()) if tied else block
        for unused in set(range(len(self._weights))).difference(*blocks):
            weight = self._weights[unused]
            zeros = weight.new_zeros(*directions.shape[:2], weight.numel())
            blocks[range(unused, unused + 1)] = Dense(zeros)
        return Rows([blocks[numbers] for numbers in sorted(blocks, key=min)])


def _items(values: Any) -> list[Any]:
    """The values, with lists and tuples among them opened up."""
    return [
        item for value in values for item in (value if isinstance(value, list | tuple) else [value])
    ]
