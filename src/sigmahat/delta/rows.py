"""Derivatives by the weights, for R directions of each of n examples, in blocks of weights.

A row's coordinates run through the trainable weights in order. Within one, they run as
(kernel positions…, inputs, outputs), the order in which the fast path's products come out. A bias
that follows its weight thus looks like the weight of one more input.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce

import torch
from torch import Tensor

from sigmahat.core.inputs import spans
from sigmahat.delta.products import large_zeros

_TILE_FLOATS = 2**20  # scratch of this size stays in a CPU's cache
_GPU_TILE_FLOATS = 2**24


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

    def mixed(self, weights: Tensor) -> "Dense":
        return Dense(mix(self.values, weights))

    def add_product(self, total: Tensor, vectors: Tensor) -> None:
        total.flatten(0, 1).addmm_(self.values.flatten(0, 1).to(vectors.dtype), vectors)

    def add_combinations(self, total: Tensor, coefficients: Tensor) -> None:
        total.addmm_(self.values.flatten(0, 1).T, coefficients.flatten(0, 1))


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

    def mixed(self, weights: Tensor) -> "Outer":
        return Outer(self.inputs, mix(self.gradients, weights))

    def add_product(self, total: Tensor, vectors: Tensor) -> None:
        if len(total) == 1 and 2 * self.inputs.shape[2] <= vectors.shape[1]:
            return self._add_dense_product(total, vectors)
        # The input is the same for all R directions, so contracting it first saves a factor R.
        used, inputs = self._used_inputs
        inputs = inputs.to(vectors.dtype)
        for gradients, tile in self._tiles(vectors):
            shared = (inputs @ tile[used]).view(len(inputs), -1, vectors.shape[1])
            if len(total) == 1:
                total[0, :, None].baddbmm_(gradients.transpose(0, 1), shared)
            else:
                total += (gradients.transpose(0, 1) @ shared).transpose(0, 1)

    def _add_dense_product(self, total: Tensor, vectors: Tensor) -> None:
        """With few inputs, the rows themselves are smaller than what a product passes through."""
        floats = _TILE_FLOATS if vectors.is_cpu else _GPU_TILE_FLOATS
        for span in spans(total.shape[1], max(32, floats // self.size)):
            part = Outer(*(factor[:, span].to(vectors.dtype) for factor in self.factors))
            total[0, span].addmm_(part.dense()[0], vectors)

    def add_combinations(self, total: Tensor, coefficients: Tensor) -> None:
        used, inputs = self._used_inputs
        for gradients, tile in self._tiles(total):
            if len(coefficients) == 1:
                weighted = gradients[0, :, :, None] * coefficients[0, :, None, :]
            else:
                weighted = gradients.permute(1, 2, 0) @ coefficients.transpose(0, 1)
            if isinstance(used, slice):
                tile.addmm_(inputs.T, weighted.flatten(1))
            else:
                tile[used] += inputs.T @ weighted.flatten(1)

    @cached_property
    def _used_inputs(self) -> tuple[Tensor | slice, Tensor]:
        """Their numbers and values [n, used]. Padding or one-hot coding can leave most at zero."""
        inputs = self.inputs[0]
        used = inputs.abs().amax(0).nonzero()[:, 0]
        return (used, inputs[:, used]) if 4 * len(used) < inputs.shape[1] else (slice(None), inputs)

    def _tiles(self, vectors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For a few outputs o at a time, as a product passes through [n, o, K]: their gradients
        [R, n, o], and a view [I, o·K] of their part of `vectors` [I·O, K]."""
        used, inputs = self._used_inputs
        _, count, outputs = self.gradients.shape
        height = count if isinstance(used, slice) else max(inputs.shape)
        floats = _TILE_FLOATS if vectors.is_cpu else _GPU_TILE_FLOATS
        by_output = vectors.view(-1, outputs, vectors.shape[1])
        for span in spans(outputs, max(1, floats // (height * vectors.shape[1]))):
            gradients = self.gradients[..., span].to(vectors.dtype).contiguous()
            yield gradients, by_output[:, span].view(len(by_output), -1)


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

    def by_weight(self, weights: Iterable[Tensor]) -> Iterator[Tensor]:
        """`dense`, one weight at a time."""
        blocks, rest = iter(self.blocks), None
        for weight in weights:
            if rest is None or not rest.shape[2]:
                rest = next(blocks).dense()
            yield rest[..., : weight.numel()]
            rest = rest[..., weight.numel() :]

    def squared_norms(self, dtype: torch.dtype) -> Tensor:
        """[R, n]"""
        norm = partial(torch.linalg.vector_norm, dim=2, dtype=dtype)
        return _sum(reduce(torch.mul, map(norm, block.factors)).square() for block in self.blocks)

    def mixed(self, weights: Tensor) -> "Rows":
        return Rows([block.mixed(weights) for block in self.blocks])

    def times(self, vectors: Tensor) -> Tensor:
        """The rows times `vectors` [P, K]: [R, n, K]."""
        total = vectors.new_zeros(*self.blocks[0].factors[-1].shape[:2], vectors.shape[1])
        for block, part in self._beside(vectors):
            block.add_product(total, part)
        return total

    def add_combinations(self, total: Tensor, coefficients: Tensor) -> None:
        """Add to `total` [P, K] the sums of all rows weighted by `coefficients` [R, n, K]."""
        for block, part in self._beside(total):
            block.add_combinations(part, coefficients)

    def _beside(self, vectors: Tensor) -> Iterator[tuple[Block, Tensor]]:
        return zip(self.blocks, vectors.split([block.size for block in self.blocks]), strict=True)

    def kernel(self, other: "Rows") -> Tensor:
        """The inner products with other rows [n, m], for R = 1. Two outer products have the
        product of their factors' inner products, which is far cheaper."""
        if self.layout != other.layout:
            return self.dense()[0] @ other.dense()[0].T
        return _sum(
            reduce(torch.Tensor.mul_, map(lambda a, b: a[0] @ b[0].T, x.factors, y.factors))
            for x, y in zip(self.blocks, other.blocks, strict=True)
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        """With the function applied to every factor."""
        return Rows([type(block)(*map(function, block.factors)) for block in self.blocks])

    def to(self, dtype: torch.dtype) -> "Rows":
        is_so = self.blocks[0].factors[0].dtype == dtype  # then the blocks keep what they cached
        return self if is_so else self.map(lambda factor: factor.to(dtype))

    def blank(self, count: int, dtype: torch.dtype) -> "Rows":
        """Room for `count` examples with this layout and R = 1."""
        return self.map(lambda each: large_zeros(count, each.shape[2], dtype, each.device)[None])

    def grouped(self, directions: int) -> "Rows":
        """A view of R = 1 rows, in which each run of `directions` is one example's."""
        return self.map(lambda factor: factor[0].unflatten(0, (-1, directions)).transpose(0, 1))

    def put(self, place: tuple[slice, slice], rows: "Rows") -> None:
        """Overwrite some directions of some examples."""
        for mine, theirs in zip(self.blocks, rows.blocks, strict=True):
            for target, source in zip(mine.factors, theirs.factors, strict=True):
                target[place] = source

    def take(self, examples: Tensor | slice) -> "Rows":
        return self.map(lambda factor: factor[:, examples])

    def reorder(self, order: Tensor, scratch_bytes: int) -> None:
        """Move example `order[i]` to place i, for R = 1, without a second copy of the rows."""
        for factor in (factor[0] for block in self.blocks for factor in block.factors):
            step = max(1, scratch_bytes // (len(factor) * factor.itemsize))
            for columns in factor.split(step, dim=1):
                columns.copy_(columns.index_select(0, order.to(factor.device)))


def mix(values: Tensor, weights: Tensor) -> Tensor:
    """For each example, the sum of `values` [R, n, m] with `weights` [R, n]: [1, n, m]."""
    weights, total = weights.to(values)[..., None], torch.zeros_like(values[:1])
    for value, weight in zip(values, weights, strict=True):
        total.addcmul_(value, weight)
    return total


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return reduce(torch.Tensor.add_, terms)
