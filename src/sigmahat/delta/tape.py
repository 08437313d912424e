"""The fast path to per-example derivatives: one forward pass, one backward pass per direction.

A layer's derivative by its weights follows from its input and its output's gradient, and an
ordinary backward pass over a batch yields the latter for every example. The tape watches each
torch call that touches a trainable weight, so a use that it has no rule for can't go unnoticed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sigmahat.core.torch_internals import is_view
from sigmahat.delta.layer_calls import LAYERS, LayerCall, spread
from sigmahat.delta.rows import Block, Dense, Rows

_ELEMENTWISE = {torch.add, torch.mul, Tensor.add, Tensor.mul, Tensor.add_, Tensor.mul_}
_REPEATING = {Tensor.expand, Tensor.repeat}

Use = tuple[LayerCall, Sequence[Tensor]]
"""A call, and its output's gradient for each direction."""


class UnsupportedError(Exception):
    """The model uses its weights in a way that the tape has no rule for."""


class Tape(TorchFunctionMode):
    """Run the forward pass inside `with Tape(…)`, then ask for `rows` or `uses`."""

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
        kwargs = kwargs or {}
        if not any(id(item) in self._numbers for item in _items([*args, *kwargs.values()])):
            return func(*args, **kwargs)
        args = self._for_each_example(func, args)
        result = func(*args, **kwargs)
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        if not any(id(item) in self._numbers for item in _items(arguments.values())):
            return result
        if not any(isinstance(item, Tensor) and item.requires_grad for item in _items([result])):
            return result  # a look at the weight's shape, say
        if func in _REPEATING and result.numel() == self._count * args[0].numel():
            return self._spread(args[0], result.shape).clone()  # a class token, say
        weights = {k: self._numbers[id(v)] for k, v in arguments.items() if id(v) in self._numbers}
        if func not in LAYERS or 0 in weights or not args or len(args[0]) != self._count:
            raise UnsupportedError(func)
        if is_view(result):  # changing a view in place would route around its edge
            result = result.clone()
        self.calls.append(LayerCall(func, arguments, weights, get_gradient_edge(result)))
        return result

    def _for_each_example(self, func: Any, args: Sequence[Any]) -> Sequence[Any]:
        """What the examples share, such as a scale or the tokens' positions, is repeated."""
        if not torch.is_grad_enabled():
            return args
        if func is functional.embedding and args[0].ndim > 1 and len(args[0]) == 1:
            return args[0].expand(self._count, *args[0].shape[1:]), *args[1:]
        if func not in _ELEMENTWISE:
            return args
        shape = torch.broadcast_shapes(*(each.shape for each in args if isinstance(each, Tensor)))
        return [self._spread(each, shape) if id(each) in self._numbers else each for each in args]

    def _spread(self, weight: Tensor, shape: torch.Size) -> Tensor:
        has_own_rows = weight.ndim == len(shape) and weight.shape[:1] != (1,)
        if shape[:1] != (self._count,) or has_own_rows:
            raise UnsupportedError("a weight is not shared by the examples")
        result, number = spread(weight, self._count, len(shape)), self._numbers[id(weight)]
        self.calls.append(LayerCall(spread, {1: weight}, {1: number}, get_gradient_edge(result)))
        return result

    def uses(self, outputs: Tensor, directions: Iterable[Tensor], again: bool = False) -> list[Use]:
        """Of the calls that the outputs depend on. The gradients can be differentiated `again`."""
        edges = [call.output for call in self.calls]
        if not edges:
            raise UnsupportedError("no weight was seen")
        grad = partial(
            torch.autograd.grad, retain_graph=True, create_graph=again, allow_unused=True
        )
        passes = [grad(outputs, edges, direction.to(outputs)) for direction in directions]
        pairs = zip(self.calls, zip(*passes, strict=True), strict=True)
        return [(call, gradients) for call, gradients in pairs if gradients[0] is not None]

    def rows(self, outputs: Tensor, directions: Tensor) -> Rows:
        uses = self.uses(outputs, directions)
        counts = Counter(number for call in self.calls for number in call.weights.values())
        shared = {number for number, count in counts.items() if count > 1}
        blocks: dict[range, Block] = {}
        with torch.no_grad():
            for call, gradients in uses:
                for numbers, block in call.blocks(gradients, shared).items():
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
