"""Calibration tempers a classifier's means and leaves its σ, and in regression widens the σ."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sigmahat.core.deployment import Moments, label_variance, mean_of
from sigmahat.core.inputs import Inputs
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.variation import Function, Variation


def _tempered(means: Tensor, likelihood: Likelihood, temperature: float) -> Tensor:
    return mean_of(likelihood, likelihood.logits(means) / temperature)


@dataclass(frozen=True)
class CalibratedVariation(Variation):
    base: Variation
    likelihood: Likelihood
    temperature: float
    variance_scale: Sequence[float]

    def means(self, batch: Inputs) -> Tensor:
        means = self.base.means(batch)
        family = self.likelihood
        return _tempered(means, family, self.temperature) if family.classifies else means

    def variance(self, function: Function, inputs: Sequence[Iterable[Inputs]]) -> Tensor:
        if len(set(self.variance_scale)) < 2:
            return self.base.variance(function, inputs) * (self.variance_scale or [1])[0]
        centres = list(map(self.base.all_means, inputs))
        scale = centres[0].new_tensor(self.variance_scale).sqrt()

        def widened(*means: Tensor) -> Tensor:
            return function(*(c + scale * (m - c) for m, c in zip(means, centres, strict=True)))

        return self.base.variance(widened, inputs)

    def sketch(self, batch: Inputs) -> Tensor:
        return self.base.sketch(batch)

    def moments(self, sample: Inputs) -> Moments:
        return CalibratedMoments(self.base.moments(sample), self)


class CalibratedMoments(Moments):
    def __init__(self, base: Moments, calibration: CalibratedVariation) -> None:
        super().__init__()
        self.base, self.likelihood = base, calibration.likelihood
        self.temperature, self.variance_scale = calibration.temperature, calibration.variance_scale

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance, noise = self.base(inputs)
        if not self.likelihood.classifies:
            scale = torch.tensor(self.variance_scale, dtype=mean.dtype, device=mean.device)
            return mean, variance * scale, noise * scale
        rounded = mean.to(next(self.parameters()).dtype)  # as those that `predict` tempers are
        mean = _tempered(rounded, self.likelihood, self.temperature)
        return mean, variance, label_variance(mean, variance)
