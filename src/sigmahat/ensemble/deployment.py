"""Ensembles and hybrids as modules. These follow `mixture` and `Hybrid.predict`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from sigmahat.core.deployment import (
    Moments,
    frozen_copies,
    label_variance,
    mean_of,
    noise_of,
    raw_outputs,
)
from sigmahat.core.inputs import Inputs
from sigmahat.core.probabilities import LARGEST_STD

if TYPE_CHECKING:
    from sigmahat.ensemble.ensemble import Ensemble


class EnsembleMoments(Moments):
    def __init__(self, ensemble: "Ensemble", factor: float) -> None:
        """`factor` times the sum of the members' squared deviations is the variance."""
        super().__init__()
        self.networks, self.likelihood = frozen_copies(ensemble.networks), ensemble.likelihood
        self.factor, self.bounded = factor, ensemble.bounded
        self.noise_scale, self.noise_floor = ensemble.variance_scale, ensemble.variance_floor

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        family = self.likelihood
        outputs = [raw_outputs(network, inputs, family) for network in self.networks]
        means = torch.stack([mean_of(family, raw) for raw in outputs])
        mean = means.mean(0)
        variance = (means - mean).square().sum(0) * self.factor
        if family.classifies:
            variance = variance.clamp_max(LARGEST_STD**2) if self.bounded else variance
            return mean, variance, label_variance(mean, variance)
        noise = torch.stack([noise_of(family, raw) for raw in outputs]).mean(0)
        return mean, variance, (noise + noise.new_tensor(self.noise_floor or 0)) * self.noise_scale


class HybridMoments(Moments):
    def __init__(
        self, parts: Sequence[Moments], factors: Sequence[float], classifies: bool, is_refit: bool
    ) -> None:
        super().__init__()
        self.parts, self.factors = nn.ModuleList(parts), factors
        self.classifies, self.is_refit = classifies, is_refit

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        (mean, *_), variances, noises = zip(*(part(inputs) for part in self.parts), strict=True)
        variance = torch.stack([f * v for f, v in zip(self.factors, variances, strict=True)]).sum(0)
        if not self.is_refit:
            return mean, variance, noises[0]
        if not self.classifies:
            return mean, variance, torch.stack(noises[1:]).mean(0)
        variance = variance.clamp_max(LARGEST_STD**2)
        return mean, variance, label_variance(mean, variance)
