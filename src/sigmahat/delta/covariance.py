"""The covariance Σ of the weights, as each estimator builds it from spectra.

For a Jacobian row f with projections a = Qᵀf and remainder r = ‖f‖² − ‖a‖²,

    fᵀM⁻¹f = Σ aₖ²/λₖ + r·t,   t = (1/λ + 1/λ_K) / 2,

and t = 1/λ_K and t = 1/λ bound it from below and above.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sigmahat.delta.eigensolver import TOLERANCE
from sigmahat.delta.estimators import matrices_of
from sigmahat.delta.influence import Influence
from sigmahat.delta.spectrum import Spectrum

_REMAINDER_ROUNDING = 8  # in units of the last digit of ‖f‖²


class Projected(NamedTuple):
    """Jacobian rows [m, P], as seen by one spectrum."""

    norms: Tensor
    """‖f‖² [m]"""
    projections: Tensor
    """[m, K]"""
    squares: Tensor


@dataclass(frozen=True, eq=False)
class Covariance:
    estimator: str
    spectra: Mapping[str, Spectrum]
    rank: int
    l2: float
    count: int
    """N"""
    sketched: bool = False
    """Whether the GGN was estimated from fewer rows than it has."""
    influence: Influence | None = None
    uneven: bool = False
    """Whether the rows had weights or groups."""

    @property
    def matrices(self) -> tuple[str, ...]:
        return matrices_of(self.estimator, self.uneven)

    @property
    def damping(self) -> float:
        """The λ that is added before inverting."""
        return self.l2

    def damped(self, l2: float) -> "Covariance":
        """With another λ."""
        return replace(self, l2=l2, influence=self.influence and replace(self.influence, l2=l2))

    @property
    def inverted(self) -> Spectrum:
        return self.spectra[self.matrices[0]]

    @property
    def between(self) -> Spectrum | None:
        return self.spectra[self.matrices[1]] if len(self.matrices) > 1 else None

    @cached_property
    def truncated(self) -> dict[str, Spectrum]:
        return {name: self.spectra[name].truncated(self.rank) for name in self.matrices}

    @property
    def _between_floor(self) -> float:
        return 0.0 if self.estimator == "jackknife" else self.l2

    @property
    def _between_rest(self) -> float:
        assert self.between is not None
        if self.estimator == "jackknife":
            return self.between.ceiling(self.rank) / 2
        return self._rest(self.between)

    def _rest(self, spectrum: Spectrum) -> float:
        """The eigenvalue, without λ, that stands for all beyond K: 1/t − λ."""
        ceiling = spectrum.ceiling(self.rank)
        return self.l2 * ceiling / (2 * self.l2 + ceiling)

    @property
    def flat_variance(self) -> float:
        """The variance of a weight that the data say nothing about."""
        return (self._between_floor / self.l2 if self.between else 1) / (self.l2 * self.count)

    def deviations(self, rows: Mapping[str, Projected]) -> Tensor:
        """√(fᵀΣf), its lower bound and its upper bound: [3, m]."""
        seen = rows[self.matrices[0]]
        norms, squares = seen.norms, seen.squares[:, : self.rank]
        result = self._deviations(rows, self.inverted.remainder(norms, squares))
        # The remainder is a difference, and Σ magnifies its rounding by up to λ₁/λ.
        eps = torch.finfo(norms.dtype).eps
        if eps * self.inverted.ceiling(1) > TOLERANCE * self.l2:
            for bound, sign in ((1, -1), (2, 1)):
                blurred = norms * (1 + sign * _REMAINDER_ROUNDING * eps)
                remainder = self.inverted.remainder(blurred, squares)
                result[bound] = self._deviations(rows, remainder)[bound]
            result[1] = result[1].minimum(result[0])  # a product's can fall as the remainder grows
        return result

    def _deviations(self, rows: Mapping[str, Projected], remainder: Tensor) -> Tensor:
        spectrum, squares = self.inverted, rows[self.matrices[0]].squares[:, : self.rank]
        values = spectrum.values[: self.rank] + self.l2
        if self.between is not None:
            return self._product_deviations(self.between, rows, remainder) / self.count**0.5
        beyond = remainder.new_tensor([self._rest(spectrum), spectrum.limit(self.rank), 0])
        head = squares @ values.reciprocal().to(squares)
        return ((head + remainder / (self.l2 + beyond[:, None])) / self.count).sqrt()

    def _product_deviations(
        self, between: Spectrum, rows: Mapping[str, Projected], remainder: Tensor
    ) -> Tensor:
        """‖u‖ in the metric of the matrix in between, where u = M⁻¹f."""
        outer, inner = (rows[name] for name in self.matrices)
        spectrum, l2, floor = self.inverted, self.l2, self._between_floor
        t, inverse = 1 / (l2 + self._rest(spectrum)), 1 / (l2 + spectrum.values[: self.rank])
        if len(inverse) == len(spectrum.vectors):
            t = 0.0
        inverse = inverse.to(remainder)
        norms = outer.squares[:, : self.rank] @ inverse.square() + t**2 * remainder
        along = (outer.projections[:, : self.rank] * (inverse - t)) @ self._overlap
        along.add_(inner.projections[:, : self.rank], alpha=t)
        squares, values = along.square(), between.values[: self.rank].to(along)
        head = squares @ values + floor * norms
        rest = between.remainder(norms, squares)
        estimate = (head + self._between_rest * rest).sqrt()
        # With B in between, σ² = uᵀBu + 2eᵀBu + eᵀBe, where e is the error in u. It is orthogonal
        # to the inverted matrix's eigenvectors, so it meets only the part of Bu outside their span.
        limit, length = between.limit(self.rank), remainder.sqrt()
        error = (1 / (l2 + self._rest(spectrum)) - 1 / (l2 + spectrum.limit(self.rank))) * length
        outside = self._outside(along.mul_(values)) + floor * t * length
        highest, drift = head + limit * rest, self._stretch * error
        crossed = torch.minimum(error * (outside + limit * rest.sqrt()), drift * highest.sqrt())
        lower = torch.maximum((head - 2 * error * outside).clamp_min(0).sqrt(), head.sqrt() - drift)
        return torch.stack([estimate, lower, (highest + 2 * crossed + drift.square()).sqrt()])

    def _outside(self, coordinates: Tensor) -> Tensor:
        """For rows in the eigenvectors of the matrix in between, a bound on the length of their
        part outside those of the inverted one."""
        whole, inside = (each.norm(dim=1) for each in (coordinates, coordinates @ self._overlap.T))
        rounding = 8 * torch.finfo(whole.dtype).eps * whole.square()
        return (((whole - inside) * (whole + inside)).clamp_min(0) + rounding).sqrt()

    @cached_property
    def _overlap(self) -> Tensor:
        outer, inner = (self.spectra[name].vectors[:, : self.rank] for name in self.matrices)
        return outer.T @ inner

    @cached_property
    def _stretch(self) -> float:
        """A bound on the length, in the metric in between, of a unit vector that is orthogonal to
        the inverted matrix's K eigenvectors."""
        assert self.between is not None
        limit = self.between.limit(self.rank)
        excess = (self.between.values[: self.rank] - limit).clamp_min(0)
        overlap = self._overlap.double().cpu() * excess.sqrt()
        top = float(torch.linalg.eigvalsh(excess.diag() - overlap.T @ overlap)[-1])
        return (max(top, 0) + limit + self._between_floor) ** 0.5

    def root(self, rows: Tensor, transposed: bool = False) -> Tensor:
        """`rows` times S, or times Sᵀ, where Σ = SSᵀ."""
        spectrum, power = self.truncated[self.matrices[0]], -1 if self.between else -0.5
        steps = [(spectrum, lambda v: (v + self.l2) ** power, self._rest(spectrum))]
        if self.between:
            between = self.truncated[self.matrices[1]]
            steps.append((between, lambda v: (v + self._between_floor) ** 0.5, self._between_rest))
        for each, function, rest in reversed(steps) if transposed else steps:
            rows = each.transform(rows.to(each.vectors), function, rest)
        return rows / self.count**0.5
