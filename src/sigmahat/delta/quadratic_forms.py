"""fᵀΣf as a module, which holds what it needs of Σ and takes only products and sums."""

import torch
from torch import Tensor, nn

from sigmahat.delta.covariance import Covariance


class QuadraticForm(nn.Module):
    """Its `forward` takes rows [..., P] to their variances [...]."""

    def of_products(self, inputs: Tensor, directions: Tensor) -> Tensor:
        """[n, D], for the rows of a dense layer: `inputs` [n, I] ⊗ `directions` [n, D, O]."""
        return self((inputs[:, None, :, None] * directions[:, :, None, :]).flatten(2))


class LowRank(QuadraticForm):
    """Whatever the estimator, Σ keeps the span of the eigenvectors to itself, and is a multiple of
    the identity outside it."""

    basis: Tensor
    inside: Tensor
    outside: Tensor

    def __init__(self, covariance: Covariance) -> None:
        super().__init__()
        spans = [spectrum.vectors for spectrum in covariance.truncated.values()]
        basis = spans[0].clone() if len(spans) == 1 else torch.linalg.qr(torch.cat(spans, 1))[0]
        other = torch.randn(1, len(basis), generator=torch.Generator().manual_seed(0)).to(basis)
        for _ in range(2):  # once leaves rounding
            other = other - other @ basis @ basis.T
        stretch = covariance.root(other).norm() / other.norm()
        self.register_buffer("basis", basis.contiguous())
        self.register_buffer("inside", covariance.root(basis.T) @ basis)
        self.register_buffer(
            "outside", stretch**2 if len(basis) > basis.shape[1] else basis.new_zeros(())
        )

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.basis.dtype)
        return self._variances(rows @ self.basis, rows.square().sum(-1))

    def of_products(self, inputs: Tensor, directions: Tensor) -> Tensor:
        inputs, directions = inputs.to(self.basis.dtype), directions.to(self.basis.dtype)
        shared = inputs @ self.basis.view(inputs.shape[1], -1)  # by all the directions
        norms = inputs.square().sum(1, keepdim=True) * directions.square().sum(2)
        return self._variances(directions @ shared.unflatten(1, (directions.shape[2], -1)), norms)

    def _variances(self, projections: Tensor, norms: Tensor) -> Tensor:
        remainder = (norms - projections.square().sum(-1)).clamp_min(0)
        return (projections @ self.inside).square().sum(-1) + self.outside * remainder
