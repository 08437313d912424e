"""An orthogonal basis for one axis of a weight: its kernel positions, inputs or outputs.

A narrow axis gets all the eigenvectors of its second moments. A wide one gets the top ones, as
Householder reflections that leave the other units nearly where they are. Time and memory then go
with the width and not with its square.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

TOP = 64
"""Eigenvectors of an axis that is more than twice as wide."""
_LEAST_TOP = 16


@dataclass(frozen=True, eq=False)
class Axis:
    vectors: Tensor
    """[groups, width, width]: the basis Q. Or [groups, width, top]: the normals of its mirrors."""
    mirrored: Tensor
    """Q = I − vectors · mirrored is the product of all the reflections. Empty for a whole basis."""

    @classmethod
    def of(cls, vectors: Tensor) -> "Axis":
        if vectors.shape[1] == vectors.shape[2]:
            return cls(vectors, vectors.new_empty(0))
        overlaps = vectors.mT @ vectors
        overlaps.diagonal(dim1=1, dim2=2).div_(2)
        mirrored = torch.linalg.solve_triangular(overlaps, vectors.mT, upper=True)
        return cls(vectors, mirrored.contiguous())

    @property
    def is_whole(self) -> bool:
        return self.vectors.shape[1] == self.vectors.shape[2]

    @property
    def cost(self) -> int:
        """Multiply-adds for each value that is rotated."""
        return self.vectors.shape[2] * (1 if self.is_whole else 2)

    def rotated(self, values: Tensor, back: bool = False) -> Tensor:
        """`values` [groups, m, width] times Q, or times Qᵀ."""
        if self.is_whole:
            return values @ (self.vectors.mT if back else self.vectors)
        into, out = (self.mirrored.mT, self.vectors.mT) if back else (self.vectors, self.mirrored)
        return values.baddbmm(values @ into, out, alpha=-1)


class Moments:
    """Σ xᵀx over rows x, or of a wide axis its product with a few random vectors."""

    def __init__(self, groups: int, width: int, others: int, like: Tensor) -> None:
        """`others` is the size of the weight's other axes, so that a bias gets a small basis."""
        self._random, top = None, min(TOP, max(_LEAST_TOP, others))
        if width > 2 * TOP:
            generator = torch.Generator().manual_seed(0)
            self._random = torch.randn(width, top, generator=generator).to(like)
        self._total = like.new_zeros(groups, width, width if self._random is None else top)

    def add(self, values: Tensor) -> None:
        """[groups, m, width]"""
        self._total.baddbmm_(values.mT, values if self._random is None else values @ self._random)

    def axis(self) -> Axis:
        total = self._total.double()
        total = total / total.abs().amax((1, 2), keepdim=True).clamp_min(1e-300)
        if self._random is None:
            # LAPACK's float32 solver can fail on the many zeros that dead units leave.
            return Axis.of(torch.linalg.eigh(total)[1].to(self._total).contiguous())
        # Nyström's approximation is FFᵀ, and FᵀF gives its eigenvectors.
        values, vectors = torch.linalg.eigh(self._random.T.double() @ total)
        least = torch.finfo(self._total.dtype).eps * values[:, -1:] + 1e-300
        factor = total @ (vectors * values.maximum(least).rsqrt()[:, None])
        top = factor @ torch.linalg.eigh(factor.mT @ factor)[1].flip(2)
        normals = torch.geqrf(top)[0].tril_(-1)
        normals.diagonal(dim1=1, dim2=2).fill_(1)
        return Axis.of(normals.to(self._total).contiguous())
