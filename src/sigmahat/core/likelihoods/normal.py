"""Real values with normal noise, which is constant or comes from the model."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.choices import VARIANCE_HEADS
from sigmahat.core.likelihoods.base import as_columns, unit_rows
from sigmahat.core.likelihoods.built_in import BuiltIn
from sigmahat.core.likelihoods.predictive import NormalPredictive, Predictive
from sigmahat.core.variance_heads import HEADS


class Normal(BuiltIn, ABC):
    """A normal distribution around `mean`, however its variance comes about."""

    @abstractmethod
    def widened(self, factors: Tensor) -> "Normal":
        """With each output's noise variance multiplied by its factor [D]."""

    def mean_jacobian(self, outputs: Tensor, columns: Tensor) -> Tensor:
        return unit_rows(outputs, columns)

    def predictive(self, mean: Tensor, std: Tensor, outputs: Tensor | None) -> Predictive:
        return NormalPredictive(mean, std)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.uncertain_losses(outputs, outputs.new_zeros(()), targets)

    def uncertain_losses(self, outputs: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        squared = (targets.to(outputs.dtype) - self.mean(outputs)).square()
        return normal_nll(squared, self.noise_variance(outputs) + variance)


@dataclass(frozen=True)
class Gaussian(Normal):
    """Outputs are means. `noise` is a standard deviation, or one per output."""

    name = "gaussian"
    noise: tuple[float, ...] | None = None

    @property
    def needs_noise(self) -> bool:
        return self.noise is None

    @classmethod
    def from_squared_errors(cls, means: Tensor) -> "Gaussian":
        noise = means.sqrt()
        if not noise.all():
            raise ValueError("The residuals are all zero, so they show no noise. Pass noise=.")
        return cls(tuple(noise.tolist()))

    def widened(self, factors: Tensor) -> "Gaussian":
        return Gaussian(tuple((factors.new_tensor(self.noise or 1.0) * factors.sqrt()).tolist()))

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        if self.noise is not None and len(self.noise) not in (1, width):
            raise ValueError(f"noise has {len(self.noise)} values for {width} outputs.")
        return as_columns(targets, width)

    def fisher_diagonal_roots(self, outputs: Tensor) -> Tensor:
        return self.noise_variance(outputs).rsqrt()

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    def noise_variance(self, outputs: Tensor) -> Tensor:
        if self.noise and len(self.noise) == 1:  # without a copy from the host
            return outputs.new_full((), self.noise[0]).square().expand_as(outputs)
        return outputs.new_tensor(self.noise or 1.0).square().expand_as(outputs)

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "noise": self.noise}


@dataclass(frozen=True)
class Heteroscedastic(Normal):
    """Outputs are D means, then D values that give the variances."""

    name = "heteroscedastic"
    variance: str = VARIANCE_HEADS[0]
    factors: tuple[float, ...] = ()
    floors: tuple[float, ...] = ()
    """Each variance is its factor times (the head's + its floor). These correct a head that has
    learnt its training rows' small residuals."""

    def widened(self, factors: Tensor) -> "Heteroscedastic":
        product = factors * factors.new_tensor(self.factors or 1.0)
        return replace(self, factors=tuple(product.tolist()))

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        columns = targets[0].numel()
        if width != 2 * columns:
            raise ValueError(
                f"For {columns} target(s) a heteroscedastic model needs {2 * columns} outputs, "
                f"means then raw variances in one tensor, but it has {width}."
            )
        return as_columns(targets, columns)

    def targets_for(self, targets: Tensor, mean: Tensor) -> Tensor:
        return as_columns(targets, mean.shape[1])

    def fisher_diagonal_roots(self, outputs: Tensor) -> Tensor:
        own, slope = (each(outputs.chunk(2, dim=-1)[1]) for each in HEADS[self.variance])
        return torch.cat([self.noise_variance(outputs).rsqrt(), slope / (math.sqrt(2) * own)], -1)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.chunk(2, dim=-1)[0]

    def noise_variance(self, outputs: Tensor) -> Tensor:
        raw = outputs.chunk(2, dim=-1)[1].contiguous()  # strided, softplus is five times slower
        variance = HEADS[self.variance][0](raw)
        variance = variance + variance.new_tensor(self.floors) if self.floors else variance
        return variance * variance.new_tensor(self.factors) if self.factors else variance

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, **vars(self)}


def normal_nll(squared_residuals: Tensor, variance: Tensor) -> Tensor:
    """Of each target."""
    return ((2 * math.pi * variance).log() + squared_residuals / variance) / 2
