"""Derivatives by the weights, for R directions of each of n examples, a block per weight tensor.

A row's coordinates run through the trainable weights in order. Within one, they run as
(kernel positions…, inputs, outputs), the order in which the fast path's products come out.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from sigmahat.delta.products import matmul


def in_row_order(weight: Tensor, leading: int = 0) -> Tensor:
    """A view of a weight, or of `leading` axes of them, with its axes in the order of a row."""
    if weight.ndim - leading < 2:
        return weight
    return weight.movedim((leading, leading + 1), (-1, -2))


def as_row(weights: Iterable[Tensor]) -> Tensor:
    return torch.cat([in_row_order(weight).flatten() for weight in weights])


def as_weights(rows: Tensor, like: Iterable[Tensor]) -> list[Tensor]:
    """Split rows [R, P] into tensors [R, *shape], undoing `as_row`."""
    shapes = [in_row_order(weight).shape for weight in like]
    parts = rows.split([shape.numel() for shape in shapes], dim=1)
    tensors = [part.reshape(len(rows), *shape) for part, shape in zip(parts, shapes, strict=True)]
    return [each.movedim((-1, -2), (1, 2)) if each.ndim > 2 else each for each in tensors]


@dataclass(frozen=True)
class Dense:
    values: Tensor
    """[R, n, size]"""

    @property
    def size(self) -> int:
        return self.values.shape[2]

    def dense(self) -> Tensor:
        return self.values

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        return torch.linalg.vector_norm(self.values, dim=2, dtype=dtype).square()

    def total(self) -> Tensor:
        return self.values.sum((0, 1))

    def times(self, vectors: Tensor) -> Tensor:
        flat = self.values.flatten(0, 1).to(vectors.dtype)
        return matmul(flat, vectors).unflatten(0, self.values.shape[:2])


@dataclass(frozen=True)
class Outer:
    """A dense layer's derivative, input ⊗ output gradient, which seldom needs multiplying out."""

    inputs: Tensor
    """[n, I]"""
    gradients: Tensor
    """[R, n, O]"""

    @property
    def size(self) -> int:
        return self.inputs.shape[1] * self.gradients.shape[2]

    def dense(self) -> Tensor:
        return (self.inputs[:, :, None] * self.gradients[:, :, None, :]).flatten(2)

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        return self.inputs.to(dtype).square().sum(1) * self.gradients.to(dtype).square().sum(2)

    def total(self) -> Tensor:
        return matmul(self.inputs.T, self.gradients.sum(0)).flatten()

    def times(self, vectors: Tensor) -> Tensor:
        # The input is the same for all R directions, so contracting it first saves a factor R.
        shared = matmul(self.inputs.to(vectors.dtype), vectors.view(self.inputs.shape[1], -1))
        per_example = shared.view(len(self.inputs), -1, vectors.shape[1])
        return (self.gradients.to(vectors.dtype).transpose(0, 1) @ per_example).transpose(0, 1)


Block = Dense | Outer


@dataclass(frozen=True)
class Rows:
    blocks: list[Block]

    def dense(self) -> Tensor:
        """[R, n, P]"""
        return torch.cat([block.dense() for block in self.blocks], dim=2)

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        """[R, n]"""
        return torch.stack([block.squared_norms(dtype) for block in self.blocks]).sum(0)

    def total(self) -> Tensor:
        """The sum of all rows [P]."""
        return torch.cat([block.total() for block in self.blocks])

    def times(self, vectors: Tensor) -> Tensor:
        """The rows times `vectors` [P, K]: [R, n, K]."""
        parts = vectors.split([block.size for block in self.blocks])
        product = self.blocks[0].times(parts[0])
        for block, part in zip(self.blocks[1:], parts[1:], strict=True):
            product += block.times(part)
        return product
