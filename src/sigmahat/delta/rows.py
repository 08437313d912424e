"""Derivatives by the weights, for R directions of each of n examples, a block per weight tensor.

A row's coordinates run through the trainable weights in order. Within one, they run as
(kernel positions…, inputs, outputs), the order in which the fast path's products come out.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor

from sigmahat.delta.products import large_zeros, matmul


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

    @property
    def factors(self) -> tuple[Tensor, ...]:
        return (self.values,)

    def dense(self) -> Tensor:
        return self.values

    def times(self, vectors: Tensor) -> Tensor:
        flat = self.values.flatten(0, 1).to(vectors.dtype)
        return matmul(flat, vectors).unflatten(0, self.values.shape[:2])

    def combined(self, coefficients: Tensor) -> Tensor:
        return matmul(coefficients.flatten(0, 1).T, self.values.flatten(0, 1))


@dataclass(frozen=True)
class Outer:
    """A dense layer's derivative, input ⊗ output gradient, which seldom needs multiplying out."""

    inputs: Tensor
    """[1, n, I]"""
    gradients: Tensor
    """[R, n, O]"""

    @property
    def size(self) -> int:
        return self.inputs.shape[2] * self.gradients.shape[2]

    @property
    def factors(self) -> tuple[Tensor, ...]:
        return self.inputs, self.gradients

    def dense(self) -> Tensor:
        return (self.inputs[..., None] * self.gradients[:, :, None, :]).flatten(2)

    def times(self, vectors: Tensor) -> Tensor:
        # The input is the same for all R directions, so contracting it first saves a factor R.
        inputs, gradients = (factor.to(vectors.dtype) for factor in self.factors)
        shared = matmul(inputs[0], vectors.view(inputs.shape[2], -1))
        per_example = shared.view(len(shared), -1, vectors.shape[1])
        return (gradients.transpose(0, 1) @ per_example).transpose(0, 1)

    def combined(self, coefficients: Tensor) -> Tensor:
        if len(coefficients) == 1:
            weighted = self.gradients[0, :, :, None] * coefficients[0, :, None, :]
        else:
            weighted = self.gradients.permute(1, 2, 0) @ coefficients.transpose(0, 1)
        return matmul(self.inputs[0].T, weighted.flatten(1)).view(self.size, -1).T


Block = Dense | Outer


@dataclass(frozen=True)
class Rows:
    blocks: list[Block]

    @property
    def count(self) -> int:
        """n"""
        return self.blocks[0].factors[0].shape[1]

    @property
    def layout(self) -> list[list[int]]:
        """The widths of each block's factors."""
        return [[factor.shape[2] for factor in block.factors] for block in self.blocks]

    def dense(self) -> Tensor:
        """[R, n, P]"""
        return torch.cat([block.dense() for block in self.blocks], dim=2)

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        """[R, n]"""
        norm = partial(torch.linalg.vector_norm, dim=2, dtype=dtype)
        return _sum(reduce(torch.mul, map(norm, block.factors)).square() for block in self.blocks)

    def times(self, vectors: Tensor) -> Tensor:
        """The rows times `vectors` [P, K]: [R, n, K]."""
        parts = vectors.split([block.size for block in self.blocks])
        return _sum(block.times(part) for block, part in zip(self.blocks, parts, strict=True))

    def add_combinations(self, total: Tensor, coefficients: Tensor) -> None:
        """Add to `total` [K, P] the sums of all rows weighted by `coefficients` [R, n, K]."""
        parts = total.split([block.size for block in self.blocks], dim=1)
        for block, part in zip(self.blocks, parts, strict=True):
            part += block.combined(coefficients)

    def kernel(self, other: "Rows") -> Tensor:
        """The inner products with other rows [n, m], for R = 1. Two outer products have the
        product of their factors' inner products, which is far cheaper."""
        if self.layout != other.layout:
            return matmul(self.dense()[0], other.dense()[0].T)
        return _sum(
            reduce(torch.Tensor.mul_, map(lambda a, b: matmul(a[0], b[0].T), x.factors, y.factors))
            for x, y in zip(self.blocks, other.blocks, strict=True)
        )


def joined(parts: Sequence[Rows], dtype: torch.dtype) -> Rows:
    """The examples of several parts with one layout and R = 1, in new memory."""
    blocks: list[Block] = []
    for matching in zip(*(part.blocks for part in parts), strict=True):
        factors = []
        for pieces in zip(*(block.factors for block in matching), strict=True):
            count, width = sum(part.count for part in parts), pieces[0].shape[2]
            room = large_zeros(count, width, dtype, pieces[0].device)
            factors.append(torch.cat([piece[0] for piece in pieces], out=room)[None])
        blocks.append(type(matching[0])(*factors))
    return Rows(blocks)


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return reduce(torch.Tensor.add_, terms)
