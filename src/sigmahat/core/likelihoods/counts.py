"""Counts, from a model that returns log rates."""

import torch
from torch import Tensor
from torch.distributions import NegativeBinomial, constraints

from sigmahat.core.likelihoods.base import LEAST_PROBABILITY, as_columns, refuse_targets, unit_rows
from sigmahat.core.likelihoods.built_in import BuiltIn
from sigmahat.core.likelihoods.predictive import Density, Predictive, Tabulated

_AS_POISSON = 1e8  # a negative binomial's size, past which its density would lose digits


class Poisson(BuiltIn):
    name = "poisson"

    def distribution(self, outputs: Tensor) -> torch.distributions.Poisson:
        return torch.distributions.Poisson(outputs.exp(), validate_args=False)

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        targets = as_columns(targets, width)
        refuse_targets(targets, targets < 0, "a count of zero or more, and not standardised")
        return targets

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        counts = targets.to(outputs.dtype)
        return outputs.exp() - counts * outputs + (counts + 1).lgamma()

    def fisher_diagonal_roots(self, outputs: Tensor) -> Tensor:
        return (outputs / 2).exp()

    def mean_jacobian(self, outputs: Tensor, columns: Tensor) -> Tensor:
        return outputs.exp() * unit_rows(outputs, columns)

    def predictive(self, mean: Tensor, std: Tensor, outputs: Tensor | None) -> Predictive:
        """A negative binomial: a Poisson whose rate has a gamma distribution."""
        rate = mean.double().clamp_min(LEAST_PROBABILITY)
        size = (rate.square() / (std.double().square() - rate).clamp_min(0)).clamp_max(_AS_POISSON)

        def density(rows: slice) -> Density:
            odds = (rate[rows] / size[rows]).log()
            return NegativeBinomial(size[rows], logits=odds, validate_args=False).log_prob

        return Tabulated(mean, std, constraints.nonnegative_integer, density)
