"""The distribution of new targets that a prediction stands for: its scores and its intervals."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.inputs import spans
from sigmahat.core.likelihoods.outcomes import Outcomes, limits, outcomes

Density = Callable[[Tensor], Tensor]
"""The log density of values [..., n, D]."""

_CELLS = 512
_TARGETS_AT_ONCE = 512  # whose tables then stay in the cache


@dataclass(frozen=True)
class Predictive(ABC):
    """All results are [n, D] in float64."""

    mean: Tensor
    std: Tensor

    @abstractmethod
    def losses(self, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def crps(self, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def intervals(self, levels: list[float]) -> tuple[Tensor, Tensor]:
        """The lower and the upper ends of the central ones: [levels, n, D]."""

    def reaches(self) -> tuple[Tensor, Tensor]:
        """What stands for σ below the mean, and above it."""
        return self.std.double(), self.std.double()

    def possible(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """An interval without what a target can't be."""
        return lower, upper


class NormalPredictive(Predictive):
    def losses(self, targets: Tensor) -> Tensor:
        return (self._z(targets).square() + math.log(2 * math.pi)) / 2 + self.std.double().log()

    def crps(self, targets: Tensor) -> Tensor:
        z = self._z(targets)
        density = (-z.square() / 2).exp() / (2 * math.pi) ** 0.5
        return self.std * (z * torch.erf(z / 2**0.5) + 2 * density - math.pi**-0.5)

    def intervals(self, levels: list[float]) -> tuple[Tensor, Tensor]:
        reach = torch.stack([_normal_reach(level) * self.std.double() for level in levels])
        return self.mean - reach, self.mean + reach

    def _z(self, targets: Tensor) -> Tensor:
        return (targets.double() - self.mean) / self.std


@dataclass(frozen=True)
class Tabulated(Predictive):
    support: Any
    density: Callable[[slice], Density]
    """For these rows."""

    def losses(self, targets: Tensor) -> Tensor:
        return -self.density(slice(None))(targets.double())

    def crps(self, targets: Tensor) -> Tensor:
        parts = []
        for rows, (_, values, p) in self._tables():  # E|X − y| − E|X − X′| / 2
            apart = values * (2 * p.cumsum(0) - p - 1)
            parts.append((p * ((values - targets[rows]).abs() - apart)).nan_to_num().sum(0))
        return torch.cat(parts)

    def intervals(self, levels: list[float]) -> tuple[Tensor, Tensor]:
        shares = [(1 + side * level) / 2 for side in (-1, 1) for level in levels]
        parts = [self._quantiles(table, shares) for _, table in self._tables()]
        lower, upper = torch.cat(parts, dim=1).chunk(2)
        return lower, upper

    def reaches(self) -> tuple[Tensor, Tensor]:
        (lower,), (upper,) = self.intervals([0.9])
        if self.support.is_discrete:  # or all the targets at an end would tie
            lower, upper = lower - 0.5, upper + 0.5
        sides = (side / _normal_reach(0.9) for side in (self.mean - lower, upper - self.mean))
        below, above = (side.maximum(self.std / 4) for side in sides)
        return below, above

    def possible(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        if self.support.is_discrete:  # one that holds no whole number gets the nearest
            lower, upper = lower.ceil() + 0.0, upper.floor()  # without a negative zero
            nearest = self.mean.round().to(lower)
            lower, upper = (end.where(lower <= upper, nearest) for end in (lower, upper))
        ends = limits(self.support, lower)
        return lower.clamp(*ends), upper.clamp(*ends)

    def _tables(self) -> Iterator[tuple[slice, Outcomes]]:
        for rows in spans(len(self.mean), max(1, _TARGETS_AT_ONCE // self.mean.shape[1])):
            mean, std = self.mean[rows].double(), self.std[rows].double()
            yield rows, outcomes(self.density(rows), self.support, mean, std, _CELLS)

    def _quantiles(self, table: Outcomes, shares: list[float]) -> Tensor:
        edges, p = (each.movedim(0, -1).contiguous() for each in (table.edges, table.probabilities))
        wanted, totals = p.new_tensor(shares).repeat(*p.shape[:2], 1), p.cumsum(-1)
        cell = torch.searchsorted(totals, wanted).clamp_max(_CELLS - 1)
        within = 1 - (totals.gather(-1, cell) - wanted) / p.gather(-1, cell)
        found = edges.gather(-1, cell).lerp(edges.gather(-1, cell + 1), within.clamp(0, 1 - 1e-9))
        return (found.floor() if self.support.is_discrete else found).movedim(-1, 0)


def _normal_reach(level: float) -> float:
    """Half the width of a normal's central interval, in standard deviations."""
    return NormalDist().inv_cdf(0.5 + level / 2)
