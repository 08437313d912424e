"""The default estimator: how far the weights would move if training were run again on a resample.

    N·Σ = A⁻¹ (V′ + sλI + N·D) A⁻¹,    A = GGN + λI,

with the effective λ. V′ is the jackknife's V, corrected for leverage. The seed adds s, through
the initial weights, and D, through the last steps. Beyond K, V′ is a multiple of the GGN.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sigmahat.delta.covariance import Covariance, Projected
from sigmahat.delta.estimators import REFIT
from sigmahat.delta.influence import Influence

# A row's remainder meets eigenvalues of these shares of the K-th, if they fall as k^-1.5.
_TAIL = ((torch.arange(16).double() + 0.5) / 16) ** 3


@dataclass(frozen=True, eq=False)
class RefitCovariance(Covariance):
    @property
    def _measured(self) -> Influence:
        assert self.influence is not None
        return self.influence

    @property
    def damping(self) -> float:
        return self._measured.l2

    @property
    def flat_variance(self) -> float:
        return float(self._variance_at(torch.zeros(())))

    def deviations(self, rows: Mapping[str, Projected]) -> Tensor:
        """The bounds give the remainder the least and the most that any eigenvalue below the K-th
        would. They leave out its correlation with the rest, and the effect of K on λ."""
        seen = rows[self.matrices[0]]
        inside = seen.projections[:, : self.rank]
        head = (inside @ self._head).mul_(inside).sum(1).clamp_min(0)
        remainder = self.inverted.remainder(seen.norms, seen.squares[:, : self.rank])
        return (head + self._beyond.to(head)[:, None] * remainder).sqrt()

    def root(self, rows: Tensor, transposed: bool = False) -> Tensor:
        vectors = self.truncated[self.matrices[0]].vectors
        values, axes = torch.linalg.eigh(self._head.double())
        head = (axes * values.clamp_min(0).sqrt() @ axes.T).to(vectors)
        rows = rows.to(vectors)
        inside = rows @ vectors
        beyond = float(self._beyond[0].sqrt()) * (vectors.shape[0] > vectors.shape[1])
        return beyond * rows + (inside @ head - beyond * inside) @ vectors.T

    @cached_property
    def _head(self) -> Tensor:
        """Σ in the eigenvectors [K, K]."""
        measured, kept = self._measured, slice(self.rank)
        middle = measured.scatter[kept, kept].clone()
        middle.diagonal().add_(
            self.count * measured.jitter[kept].to(middle) + measured.seed * measured.l2
        )
        inverse = (self.inverted.values[kept] + measured.l2).reciprocal().to(middle)
        return middle * inverse.outer(inverse) * (measured.gain / self.count)

    @cached_property
    def _beyond(self) -> Tensor:
        """The variance of a unit vector outside the eigenvectors, and its bounds."""
        spectrum = self.inverted
        typical = self._variance_at(_TAIL * spectrum.ceiling(self.rank)).mean()
        limit, measured = spectrum.limit(self.rank), self._measured
        peak = measured.l2 * (1 - 2 * measured.seed / max(self._scatter_per_curvature, 1e-300))
        ends = self._variance_at(typical.new_tensor([0, min(max(peak, 0), limit), limit]))
        return torch.stack([typical, ends.min(), ends.max()])

    @cached_property
    def _scatter_per_curvature(self) -> float:
        measured, beyond = self._measured, slice(self.rank, None)
        scatter = float(measured.scatter.diagonal()[beyond].sum()) + measured.scatter_outside
        curvature = float(self.inverted.values[beyond].sum()) + measured.curvature_outside
        return scatter / curvature if curvature else 0.0

    def _variance_at(self, values: Tensor) -> Tensor:
        measured, values = self._measured, values.double()
        middle = self._scatter_per_curvature * values + measured.seed * measured.l2
        return middle / (values + measured.l2).square() * (measured.gain / self.count)


def covariance_with(like: Covariance, **changes: Any) -> Covariance:
    """Of the class that its estimator needs."""
    settings = {field.name: getattr(like, field.name) for field in fields(like)} | changes
    return (RefitCovariance if settings["estimator"] == REFIT else Covariance)(**settings)
