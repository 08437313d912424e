"""Let held-out rows set the size of the `refit` estimator, the noise, and λ.

The weights' spread is what makes errors larger on new rows than on the training rows. So the gap
between the two mean squared errors measures the epistemic variance, without any model of training.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from sigmahat.core.examples import Batches, Examples, Inputs
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.loss import evaluated
from sigmahat.core.noise import noise_factors
from sigmahat.core.targets import weights_of
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.influence import Influence
from sigmahat.delta.problem import Problem
from sigmahat.delta.propagation import Quantity, deviations

# Chosen on the design half of benchmarks/sizes.
VARIANCE_PER_GAP = 0.4
TRUST = 0.3
"""The weight of a precisely measured gap, for as long as it roughly agrees with the estimate."""
AGREEMENT = 3.0
"""The factor in variance, beyond the gap's own uncertainty, past which the gap alone decides."""
_SAMPLE = 20_000  # training rows, to set beside the held-out ones


def sized(
    influence: Influence,
    module: nn.Module,
    noise_model: Likelihood,
    stds_for: Callable[[Inputs], Tensor],
    validation: Batches,
    training: Batches,
) -> Influence:
    """With the gain and the noise that `validation` asks for. `stds_for` gives the epistemic σ."""

    def measured(batch: Examples, held_out: bool) -> Tensor:
        """[n, 4, targets]: which count, their squared errors, noises and epistemic variances."""
        loss = evaluated(module, batch, noise_model)
        noise = noise_model.noise_variance(loss.outputs)
        variances = noise, stds_for(batch.inputs).double().square() if held_out else noise
        known = (loss.weights > 0).double()
        parts = [known, loss.squared_errors, *map(noise_model.by_target, variances)]
        table = torch.stack(parts, dim=1)[known.any(1)]
        return (table * table[:, :1]).sum(2, keepdim=True) if noise_model.classifies else table

    seen = torch.cat([measured(batch, False) for batch in training.spread(_SAMPLE).each()])
    unseen = torch.cat([measured(batch, True) for batch in validation.each()])
    known, errors, noise, variances = unseen.unbind(1)
    units = (
        1 if noise_model.classifies else (errors * known).sum(0).clamp_min(1e-300) / known.sum(0)
    )

    def totals(table: Tensor, part: int) -> Tensor:
        shares = 1 if noise_model.classifies else table[:, 0] / table[:, 0].mean(0)
        return (table[:, part] * shares / units).nansum(1)

    # Augmented rows are harder than the held-out ones, so no gap between them says anything.
    gap = totals(unseen, 3), totals(unseen, 1), totals(seen, 1)
    gain = gain_for(*gap) if training.draws == 1 else 1.0
    if factors := influence.noise_factors:
        further = noise_factors(errors, noise, gain * variances, known)
        factors = (further * noise.new_tensor(factors)).tolist()
    return replace(influence, gain=gain, noise_factors=factors)


def gain_for(variances: Tensor, held_out: Tensor, training: Tensor) -> float:
    """What multiplies the covariance. `variances` are the epistemic ones of the held-out rows, and
    the others the squared errors of held-out and of training rows, each summed over outputs."""
    predicted = float(variances.mean()) / VARIANCE_PER_GAP
    if not predicted or min(len(held_out), len(training)) < 2:
        return 1.0
    gap = float(held_out.mean() - training.mean()) / predicted
    error = math.hypot(*(float(e.std()) / len(e) ** 0.5 for e in (held_out, training))) / predicted
    # A few rows may by chance all have small errors, and so seem precise.
    weight = TRUST / (1 + (2 * max(error, 2 / len(held_out) ** 0.5) / max(gap, 1)) ** 2)
    nudged = max(gap, error, 1e-6) ** weight
    least, most = (gap - 2 * error) / AGREEMENT, (max(gap, 0) + 2 * error) * AGREEMENT
    return min(max(nudged, least), most)


def best_l2(
    held_out: Problem, logits_for: Callable[[Inputs], Quantity], start: Covariance
) -> float:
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
