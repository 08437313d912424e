"""Σ as a diagonal in each weight's basis (eigenvalue-corrected KFAC, George et al. 2018).

With μ, γ and v the diagonals there of the GGN, the OPG and the gradients' scatter, N·Σ is

    ggn  1/(μ + λ)      opg  1/(γ + λ)      jackknife  v/(μ + λ)²
    refit  gain · (v/(μ + λ)² + seed/(μ + λ)),

where `refit` takes a multiple of μ for v unless the rows have weights or groups.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from sigmahat.core.choices import require_choice
from sigmahat.core.likelihoods import Likelihood, Normal
from sigmahat.core.storage import Stored
from sigmahat.delta.curvature import Curvature, Gauge
from sigmahat.delta.derivatives import Derivatives
from sigmahat.delta.estimators import ESTIMATORS, KRONECKER, REFIT
from sigmahat.delta.evidence import likeliest_for
from sigmahat.delta.kronecker.axes import Axis
from sigmahat.delta.kronecker.basis import Bases, Basis, Shape
from sigmahat.delta.kronecker.draws import DrawsInBasis
from sigmahat.delta.kronecker.form import DiagonalInBasis
from sigmahat.delta.kronecker.gauge import Squares
from sigmahat.delta.pushforward import MOST_EXACT, Draws
from sigmahat.delta.quadratic_forms import QuadraticForm

DRAWS = 64  # which give σ to about 9%, less than the approximation's own error

Diagonals = Mapping[str, Sequence[Tensor]]
"""For each matrix, that of each weight."""


@dataclass(frozen=True)
class Settings:
    estimator: str
    l2: float
    count: int
    """N"""
    drawn_rows: int
    sketched: bool
    refit_l2: float | None = None
    """None if `refit` was not fitted."""
    scatter_per_curvature: float | None = None
    """None if `refit` has the scatter's own diagonal."""
    seed: float = 0.1
    gain: float = 1.0
    noise_factors: Sequence[float] = ()


@dataclass(frozen=True, eq=False)
class Kronecker(Curvature):
    bases: Bases
    diagonals: Diagonals
    settings: Settings

    name, has_bounds, most_rows = KRONECKER, False, DRAWS

    def changed(self, **settings: Any) -> Self:
        return replace(self, settings=replace(self.settings, **settings))

    def variance_of(self, number: int) -> Tensor:
        """Σ's diagonal for one weight."""
        return self._variance({name: each[number] for name, each in self.diagonals.items()})

    def _variance(self, diagonals: Mapping[str, Tensor]) -> Tensor:
        own, curvature = self.settings, diagonals[ESTIMATORS[self.estimator][0]]
        inverse = (curvature + self.damping).reciprocal_()
        if self.estimator == "jackknife":
            return inverse.square_().mul_(diagonals["scatter"]).div_(own.count)
        if self.estimator != REFIT:
            return inverse.div_(own.count)
        if own.scatter_per_curvature is None:
            middle = diagonals["scatter"] * inverse
        else:
            middle = (curvature * inverse).mul_(own.scatter_per_curvature)
        return middle.add_(own.seed).mul_(inverse).mul_(own.gain / own.count)

    @cached_property
    def _variances(self) -> list[Tensor]:
        return list(map(self.variance_of, range(len(self.bases.each))))

    @classmethod
    def gauge(cls, variants: Sequence[Self], derivatives: Derivatives) -> Gauge:
        first = variants[0]
        if len(variants) == 1:
            return Squares(first.bases, [first._variances.__getitem__], derivatives)
        # Each variant's would take the model's memory again.
        return Squares(first.bases, [each.variance_of for each in variants], derivatives)

    def root(self, rows: Tensor, transposed: bool = False) -> Tensor:
        parts = rows.to(self._variances[0]).split([each.numel() for each in self._variances], 1)
        results = []
        for basis, variance, part in zip(self.bases.each, self._variances, parts, strict=True):
            if transposed:
                scaled = part.unflatten(1, variance.shape) * variance.sqrt()
                results.append(basis.to_rows(scaled.movedim(1, 0)))
            else:
                results.append((basis.to_basis(part).movedim(0, 1) * variance.sqrt()).flatten(1))
        return torch.cat(results, dim=1)

    def draws(self, derivatives: Derivatives, room: int, count: int | None = None) -> Draws:
        if derivatives.size <= MOST_EXACT:
            return super().draws(derivatives, room, count)
        return DrawsInBasis(self.bases, self.variance_of, derivatives, count or DRAWS)

    def quadratic_form(self) -> QuadraticForm:
        numbers = range(len(self.bases.each))
        return DiagonalInBasis(self.bases.each, list(map(self.variance_of, numbers)))

    @property
    def flat_variance(self) -> float:
        return float(self._variance(dict.fromkeys(self.diagonals, torch.zeros(()).double())))

    @property
    def dtype(self) -> torch.dtype:
        return self._inverted[0].dtype

    @property
    def _inverted(self) -> Sequence[Tensor]:
        return self.diagonals[ESTIMATORS[self.estimator][0]]

    @property
    def estimator(self) -> str:
        return self.settings.estimator

    @property
    def l2(self) -> float:
        return self.settings.l2

    @property
    def damping(self) -> float:
        return (self.estimator == REFIT and self.settings.refit_l2) or self.l2

    @property
    def rank(self) -> int:
        return sum(map(torch.numel, self._inverted))

    def using(self, estimator: str | None, rank: int | None, l2: float | None) -> Self:
        if rank is not None and rank < self.rank:
            raise ValueError(
                "This fit has Kronecker curvature, which has no rank to lower. For eigenpairs, "
                f"fit again with rank={rank}."
            )
        fitted = [name for name, needs in ESTIMATORS.items() if set(needs) <= set(self.diagonals)]
        fitted = [name for name in fitted if name != REFIT or self.settings.refit_l2]
        require_choice("fitted estimator", estimator := estimator or self.estimator, fitted)
        new = self.changed(estimator=estimator)
        return new if l2 is None else new.damped(l2)

    def damped(self, l2: float) -> Self:
        return self.changed(l2=l2, refit_l2=self.settings.refit_l2 and l2)

    @cached_property
    def histogram(self) -> tuple[Tensor, Tensor]:
        """The inverted diagonal as values, eight to a factor of two, and how many have each."""
        counts = torch.zeros(2**11, dtype=torch.int64)
        for diagonal in self._inverted:  # a float's leading bits are its logarithm
            bins = diagonal.float().flatten().view(torch.int32) >> 20
            counts += torch.bincount(bins.clamp_min_(0), minlength=len(counts)).cpu()
        used = counts[1:].nonzero()[:, 0] + 1
        return (used.int() * 2**20 + 2**19).view(torch.float32).double(), counts[used].double()

    def likeliest_l2(self, squared_norm: float) -> float:
        return likeliest_for(*self.histogram, self.settings.count, squared_norm)

    def with_seed_share(self, share: float) -> Self:
        return self.changed(seed=share * self.settings.seed)

    def alone(self) -> Self:
        own, needed = self.settings, set(ESTIMATORS[self.estimator])
        if self.estimator == REFIT and own.scatter_per_curvature is None:
            needed.add("scatter")
        kept = replace(self, diagonals={name: self.diagonals[name] for name in sorted(needed)})
        return kept if self.estimator == REFIT else kept.changed(refit_l2=None)

    def noise_model(self, likelihood: Likelihood) -> Likelihood:
        if not (factors := self.settings.noise_factors):
            return likelihood
        assert isinstance(likelihood, Normal)
        return likelihood.widened(torch.tensor(factors, dtype=torch.float64))

    def without_noise(self) -> Self:
        return self.changed(noise_factors=())

    def eigenvalues(self) -> Tensor:
        return torch.cat([each.flatten() for each in self._inverted]).sort(descending=True)[0].cpu()

    def diagnostics(self) -> dict[str, Any]:
        return {"sketched": self.settings.sketched, "drawn_rows": self.settings.drawn_rows}

    def stored(self) -> Stored:
        bases, tensors = self.bases.each, dict[str, Tensor]()
        for number, basis in enumerate(bases):
            tensors |= {f"axes/{number}/{name}": axis.vectors for name, axis in basis.axes.items()}
            tensors |= {f"{name}/{number}": each[number] for name, each in self.diagonals.items()}
        header = {
            "settings": vars(self.settings),
            "shapes": [basis.shape for basis in bases],
            "dense_floats": self.bases.dense_floats,
            "matrices": list(self.diagonals),
        }
        return Stored(header, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})

    @classmethod
    def restore(cls, stored: Stored, device: torch.device) -> Self:
        def group(name: str) -> dict[str, Tensor]:
            return {k: torch.from_numpy(v).to(device) for k, v in stored.group(name).items()}

        header = stored.header
        bases = [
            Basis(Shape(*shape), {k: Axis.of(v) for k, v in group(f"axes/{number}").items()})
            for number, shape in enumerate(header["shapes"])
        ]
        found = {name: group(name) for name in header["matrices"]}
        diagonals = {k: [v[str(n)] for n in range(len(bases))] for k, v in found.items()}
        return cls(Bases(bases, header["dense_floats"]), diagonals, Settings(**header["settings"]))
