"""Small perceptrons as one stack of weights, so that they all advance in one product."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

WIDTH = 96


class Networks(NamedTuple):
    """Two hidden layers, and a linear path around them. The first axis is over the networks."""

    first: Tensor
    second: Tensor
    last: Tensor
    first_bias: Tensor
    second_bias: Tensor
    last_bias: Tensor
    linear: Tensor

    @classmethod
    def draw(cls, count: int, features: int, outputs: int, source: torch.Generator) -> "Networks":
        def uniform(rows: int, columns: int, fan_in: int) -> Tensor:
            values = torch.rand(count, rows, columns, generator=source, dtype=torch.float32)
            return (2 * values - 1) / fan_in**0.5

        layers = (features, WIDTH), (WIDTH, WIDTH), (WIDTH, outputs)
        weights = [uniform(fan_in, units, fan_in) for fan_in, units in layers]
        biases = [uniform(1, units, fan_in) for fan_in, units in layers]
        linear = torch.zeros(count, features, outputs, dtype=torch.float32)
        return cls._make([*weights, *biases, linear])

    @classmethod
    def joined(cls, parts: Sequence["Networks"]) -> "Networks":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def __call__(self, features: Tensor, drop: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """From [networks, n, features] to [networks, n, outputs]. `drop` is dropout."""
        values = features
        for weight, bias in ((self.first, self.first_bias), (self.second, self.second_bias)):
            values = bias.baddbmm(values, weight).relu_()
            values = drop(values) if drop else values
        return self.last_bias.baddbmm(values, self.last) + features @ self.linear

    def gated(self, gates: Tensor) -> "Networks":
        """With each feature multiplied by its gate [networks, features, 1] on its way in."""
        return self._replace(first=self.first * gates)
