"""Derivatives by one weight in its basis, for R directions of n examples.

All that Kronecker curvature needs of them is their squares: summed over the examples they are a
diagonal, and summed over the weights with a variance for each they are an output's variance.
Diagonals and variances are [groups, kernel · inputs, outputs].
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sigmahat.core.inputs import spans

_TILE_FLOATS, _GPU_TILE_FLOATS = 2**18, 2**25
_TOUCHING = 8  # what an elementwise step costs, in a product's multiply-adds


@dataclass(frozen=True)
class Whole:
    values: Tensor
    """[groups, R, n, kernel · inputs, outputs]"""

    def add_squares(self, total: Tensor) -> None:
        total += self.values.square().sum((1, 2))

    def add_sum(self, total: Tensor, examples: slice) -> None:
        total += self.values[:, :, examples].sum((1, 2))

    def weighted_squares(self, variances: Tensor) -> Tensor:
        """[R, n]"""
        squares = self.values.square().flatten(3).flatten(1, 2)
        return (squares @ variances.flatten(1)[..., None]).sum(0).view(self.values.shape[1:3])


@dataclass(frozen=True)
class Products:
    """Σ over positions of patch ⊗ gradient, which is never held for a whole large layer."""

    patches: Tensor
    """[groups, n, positions, kernel · inputs]"""
    gradients: Tensor
    """[groups, R, n, positions, outputs]"""

    def add_squares(self, total: Tensor) -> None:
        if self._goes_by_pairs:
            for times, patches, gradients in self._pairs():
                summed = gradients.sum(1) if gradients.shape[1] > 1 else gradients[:, 0]
                total.baddbmm_(patches.mT, summed.flatten(1, 2), alpha=times)
            return
        for _, _, rows, tile in self._tiles():
            if tile.shape[1] == 1:
                total[:, rows].addcmul_(tile[:, 0], tile[:, 0])
            else:
                total[:, rows] += tile.square_().sum(1)

    def add_sum(self, total: Tensor, examples: slice) -> None:
        gradients = self.gradients[:, :, examples].sum(1)
        total.baddbmm_(self.patches[:, examples].flatten(1, 2).mT, gradients.flatten(1, 2))

    def weighted_squares(self, variances: Tensor) -> Tensor:
        result = variances.new_zeros(self.gradients.shape[1:3])
        if self._goes_by_pairs:
            for times, patches, gradients in self._pairs():
                shared = (patches @ variances).view_as(gradients[:, :1])
                result.add_(gradients.mul_(shared).sum((0, 3, 4)), alpha=times)
            return result.clamp_min_(0)
        for direction, examples, rows, tile in self._tiles():
            squares, own = tile.square_().flatten(2), variances[:, rows].flatten(1)
            sums = squares[0] @ own[0] if len(own) == 1 else (squares * own[:, None]).sum((0, 2))
            result[direction, examples] += sums
        return result

    @property
    def _goes_by_pairs(self) -> bool:
        _, directions, _, positions, outputs = self.gradients.shape
        size, pairs = self.patches.shape[3] * outputs, positions * (positions + 1) // 2
        touched = self.patches.shape[3] + 3 * directions * outputs
        by_pairs = pairs * (size + _TOUCHING * touched)
        return by_pairs < directions * size * (positions + 2 * _TOUCHING)

    def _pairs(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """(Σ aₜgₜ)² = Σ (aₜaᵤ)(gₜgᵤ) is again a product, with a position for each pair, and all
        the directions share its patches. For each distance u − t: how often its pairs count, their
        patches [groups, n · pairs, ·] and their gradients."""
        patches, gradients, count = self.patches, self.gradients, self.patches.shape[2]
        for distance in range(count):
            own = patches[:, :, distance:] * patches[:, :, : count - distance]
            paired = gradients[:, :, :, distance:] * gradients[:, :, :, : count - distance]
            yield 2 if distance else 1, own.flatten(1, 2), paired

    def _tiles(self) -> Iterator[tuple[int, slice, slice, Tensor]]:
        """The derivatives in pieces [groups, examples, rows, outputs] that stay in the cache."""
        groups, directions, count, _, outputs = self.gradients.shape
        floats = _TILE_FLOATS if self.patches.is_cpu else _GPU_TILE_FLOATS
        height = max(1, floats // (groups * outputs))
        for rows in spans(self.patches.shape[3], height):
            for examples in spans(count, max(1, height // (rows.stop - rows.start))):
                patches = self.patches[:, examples, :, rows].mT
                for direction in range(directions):
                    tile = patches @ self.gradients[:, direction, examples]
                    yield direction, examples, rows, tile


@dataclass(frozen=True)
class Lookups:
    """Of an embedding, whose outputs are its tokens: one for each token that an example has."""

    count: int
    examples: Tensor
    tokens: Tensor
    values: Tensor
    """[R, lookups, width]"""

    def add_squares(self, total: Tensor) -> None:
        total[0].index_add_(1, self.tokens, self.values.square().sum(0).T)

    def add_sum(self, total: Tensor, examples: slice) -> None:
        chosen = (examples.start <= self.examples) & (self.examples < examples.stop)
        total[0].index_add_(1, self.tokens[chosen], self.values[:, chosen].sum(0).T)

    def weighted_squares(self, variances: Tensor) -> Tensor:
        sums = (self.values.square() * variances[0][:, self.tokens].T).sum(2)
        return torch.zeros(len(sums), self.count).to(sums).index_add_(1, self.examples, sums)


Rotated = Whole | Products | Lookups
