"""Let held-out rows set the size of the `refit` estimator, the noise, and λ.

The weights' spread is what makes errors larger on new rows than on the training rows. So the gap
between the two mean squared errors measures the epistemic variance, without any model of training.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sigmahat.core.inputs import Inputs
from sigmahat.core.loss import BatchLoss, evaluated
from sigmahat.core.noise import noise_factors
from sigmahat.core.targets import weights_of
from sigmahat.delta.curvature import Curvature
from sigmahat.delta.influence import Influence
from sigmahat.delta.problem import Problem
from sigmahat.delta.propagation import Quantity, deviations

# Chosen on the design half of benchmarks/sizes.
VARIANCE_PER_GAP = 0.4
TRUST = 0.3
"""The weight of a precisely measured gap, for as long as it roughly agrees with the estimate."""
AGREEMENT = 3.0
"""The factor in variance, beyond the gap's own uncertainty, past which the gap alone decides."""
TRAINING_ROWS = 20_000  # to set beside the held-out ones


def error_table(loss: BatchLoss, variances: Tensor | None = None) -> Tensor:
    """[n, 4, targets]: which count, their squared errors, noises and epistemic `variances`."""
    family, known = loss.likelihood, (loss.weights > 0).double()
    noise = family.noise_variance(loss.outputs)
    both = map(family.by_target, (noise, noise if variances is None else variances))
    table = torch.stack([known, loss.squared_errors, *both], dim=1)[known.any(1)]
    return (table * table[:, :1]).sum(2, keepdim=True) if family.classifies else table


@dataclass(frozen=True)
class Errors:
    """The tables of training and of held-out rows, and each row's totals over its targets."""

    seen: Tensor
    unseen: Tensor
    classifies: bool

    @property
    def units(self) -> Tensor:
        """Each target's held-out error, so that none counts more for its scale."""
        known, errors = self.unseen[:, 0], self.unseen[:, 1]
        if self.classifies:
            return errors.new_ones(())
        return (errors * known).sum(0).clamp_min(1e-300) / known.sum(0)

    @property
    def training(self) -> Tensor:
        return self._totals(self.seen, 1)

    @property
    def held_out(self) -> Tensor:
        return self._totals(self.unseen, 1)

    @property
    def variances(self) -> Tensor:
        return self._totals(self.unseen, 3)

    def _totals(self, table: Tensor, part: int) -> Tensor:
        shares = 1 if self.classifies else table[:, 0] / table[:, 0].mean(0)
        return (table[:, part] * shares / self.units).nansum(1)


def sized(
    influence: Influence,
    variances_for: Callable[[Inputs], Tensor],
    training: Problem,
    held_out: Problem,
) -> Influence:
    """With the gain and the noise that held-out rows ask for, given their epistemic variances."""
    family, seen, unseen = influence.noise_model(training.likelihood), [], []
    for batch in training.examples.spread(TRAINING_ROWS).each():
        seen.append(error_table(evaluated(training.derivatives.module, batch, family)))
    for batch in held_out.examples.each():
        loss = evaluated(held_out.derivatives.module, batch, family)
        unseen.append(error_table(loss, variances_for(batch.inputs)))
    both = Errors(torch.cat(seen), torch.cat(unseen), family.classifies)
    # Augmented rows are harder than the held-out ones, so no gap between them says anything.
    is_plain = training.examples.draws == 1
    gain = gain_for(both.variances, both.held_out, both.training) if is_plain else 1.0
    if factors := influence.noise_factors:
        known, errors, noise, variances = both.unseen.unbind(1)
        further = noise_factors(errors, noise, gain * variances, known)
        factors = (further * noise.new_tensor(factors)).tolist()
    return replace(influence, gain=gain, noise_factors=factors)


def gap_between(held_out: Tensor, training: Tensor) -> tuple[float, float]:
    """That of their means, and its standard error."""
    errors = (float(e.std().nan_to_num()) / len(e) ** 0.5 for e in (held_out, training))
    return float(held_out.mean() - training.mean()), math.hypot(*errors)


def gain_for(variances: Tensor, held_out: Tensor, training: Tensor) -> float:
    """What multiplies the covariance. `variances` are the epistemic ones of the held-out rows, and
    the others the squared errors of held-out and of training rows, each summed over outputs."""
    predicted = float(variances.mean()) / VARIANCE_PER_GAP
    if not predicted or min(len(held_out), len(training)) < 2:
        return 1.0
    gap, error = (each / predicted for each in gap_between(held_out, training))
    # A few rows may by chance all have small errors, and so seem precise.
    weight = TRUST / (1 + (2 * max(error, 2 / len(held_out) ** 0.5) / max(gap, 1)) ** 2)
    nudged = max(gap, error, 1e-6) ** weight
    least, most = (gap - 2 * error) / AGREEMENT, (max(gap, 0) + 2 * error) * AGREEMENT
    return min(max(nudged, least), most)


def best_l2(held_out: Problem, logits_for: Callable[[Inputs], Quantity], start: Curvature) -> float:
    """The λ with the lowest predictive loss, on a grid around that of `start`."""
    grid = [start.damped(start.l2 * 10 ** (step / 4)) for step in range(-8, 21)]
    totals, family = torch.zeros(len(grid), dtype=torch.float64), held_out.likelihood
    for batch in held_out.examples.each():
        logits, weights = logits_for(batch.inputs), weights_of(batch, family).cpu()
        outputs, stds = deviations(
            held_out.derivatives, batch.inputs, logits, grid, held_out.chunk_bytes
        )
        for total, std in zip(totals, stds[:, 0].double(), strict=True):
            total += (
                family.uncertain_losses(outputs, std.square(), batch.targets.cpu()) * weights
            ).sum()
    return grid[int(totals.argmin())].l2
