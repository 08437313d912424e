"""fᵀΣf under Kronecker curvature, as a module that can be deployed."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sigmahat.delta.kronecker.axes import Axis
from sigmahat.delta.kronecker.basis import Basis
from sigmahat.delta.quadratic_forms import QuadraticForm


class _OfWeight(nn.Module):
    variances: Tensor

    def __init__(self, basis: Basis, variances: Tensor) -> None:
        super().__init__()
        self.shape, self.names = basis.shape, list(basis.axes)
        self.register_buffer("variances", variances)
        for name, axis in basis.axes.items():
            self.register_buffer(f"{name}_vectors", axis.vectors.clone())
            self.register_buffer(
                f"{name}_mirrored", None if axis.is_whole else axis.mirrored.clone()
            )

    def _axis(self, name: str) -> Axis:
        return Axis(getattr(self, f"{name}_vectors"), getattr(self, f"{name}_mirrored"))

    def forward(self, rows: Tensor) -> Tensor:
        rotated = Basis(self.shape, {name: self._axis(name) for name in self.names}).to_basis(rows)
        return (rotated.square() * self.variances[:, None]).sum((0, 2, 3))

    def squares(self, name: str, values: Tensor) -> Tensor:
        """Of `values` [m, width], rotated."""
        return (
            self._axis(name).rotated(values[None])[0] if name in self.names else values
        ).square()


class DiagonalInBasis(QuadraticForm):
    def __init__(self, bases: Sequence[Basis], variances: Sequence[Tensor]) -> None:
        super().__init__()
        self._sizes = [each.numel() for each in variances]
        self.parts = nn.ModuleList(map(_OfWeight, bases, variances))

    def forward(self, rows: Tensor) -> Tensor:
        own = rows.to(next(self.buffers()).dtype).flatten(0, -2).split(self._sizes, 1)
        variances = [part(each) for part, each in zip(self.parts, own, strict=True)]
        return torch.stack(variances).sum(0).view(rows.shape[:-1])

    def of_products(self, inputs: Tensor, directions: Tensor) -> Tensor:
        """The weight has the first of the inputs, and a bias the last."""
        total, start = directions.new_zeros(()), 0
        for part in self.parts:
            assert isinstance(part, _OfWeight)
            own = inputs[:, start : (start := start + part.shape.inputs)]
            shared = part.squares("inputs", own) @ part.variances[0]
            squares = part.squares("outputs", directions.flatten(0, 1)).view_as(directions)
            total = total + (squares * shared[:, None]).sum(2)
        return total
