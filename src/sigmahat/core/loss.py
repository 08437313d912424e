"""A batch's loss as a function of its raw outputs, with each target's weight applied."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from sigmahat.core.examples import Batches, Examples
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.network import outputs_for
from sigmahat.core.targets import weights_of


@dataclass(frozen=True)
class BatchLoss:
    likelihood: Likelihood
    outputs: Tensor
    """[n, width]"""
    batch: Examples

    @property
    def each(self) -> Tensor:
        """[n]"""
        return self.likelihood.nll(self.outputs, self._targets, self.batch.weights)

    @property
    def gradient(self) -> Tensor:
        """[n, width]"""
        return self.likelihood.nll_gradient(self.outputs, self._targets, self.batch.weights)

    @property
    def gradient_as_curvature(self) -> Tensor:
        """A gradient's square has its weight twice, and this one's just once."""
        if self.batch.weights is None:
            return self.gradient
        return replace(self, batch=replace(self.batch, weights=self.weights.sqrt())).gradient

    @property
    def rank(self) -> int:
        """How many roots r the curvature Σ rrᵀ has."""
        return self.likelihood.fisher_rank(self.outputs.shape[1])

    def roots(self, numbers: Tensor) -> Tensor:
        """Those with these numbers [R, n], which are zero past the `rank`: [R, n, width]."""
        chosen = functional.one_hot(numbers.clamp_max(self.rank), self.rank + 1)[..., :-1]
        return self.combined(chosen.to(self.outputs))

    def combined(self, factors: Tensor) -> Tensor:
        """The sum of the roots times `factors`, from [..., n, rank] to [..., n, width]."""
        return self.likelihood.fisher_sum(self.outputs, self._weighted(factors))

    @cached_property
    def whitened_residuals(self) -> Tensor:
        """The factors [n, rank] that are `combined` into the gradient."""
        return self._weighted(self.likelihood.whitened_residuals(self.outputs, self._targets))

    @cached_property
    def along_residuals(self) -> tuple[Tensor, Tensor]:
        """The direction [n, rank] and the length [n] of the whitened residuals."""
        lengths = self.whitened_residuals.norm(dim=1, keepdim=True)
        return (self.whitened_residuals / lengths).where(lengths > 0, self.rank**-0.5), lengths[
            :, 0
        ]

    @cached_property
    def weights(self) -> Tensor:
        """[n, targets]"""
        return weights_of(self.batch, self.likelihood).to(self.outputs)

    @property
    def squared_errors(self) -> Tensor:
        """[n, targets], without the weights."""
        residuals = self.likelihood.residuals(self.outputs, self._targets)
        return self.likelihood.by_target(residuals.square())

    @cached_property
    def _targets(self) -> Tensor:
        return self.batch.targets.to(self.outputs.device).clone()  # inference mode may have made it

    def _weighted(self, factors: Tensor) -> Tensor:
        if self.batch.weights is None:
            return factors
        return factors * self.weights.sqrt().repeat(1, self.rank // self.weights.shape[1])


def evaluated(module: nn.Module, batch: Examples, likelihood: Likelihood) -> BatchLoss:
    """In float64 on the CPU."""
    return BatchLoss(likelihood, outputs_for(module, batch.inputs).double(), batch)


def mean_squared_errors(module: nn.Module, data: Batches, likelihood: Likelihood) -> Tensor:
    """Of each target, weighted."""
    losses = (evaluated(module, batch, likelihood) for batch in data.each())
    sums = [torch.stack([e.squared_errors * e.weights, e.weights]).sum(1) for e in losses]
    errors, weights = torch.stack(sums).sum(0)
    if not weights.all():
        raise ValueError(f"Target {int(weights.argmin())} is missing in every row. Leave it out.")
    return errors / weights
