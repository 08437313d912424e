"""Let held-out rows set the size of the `refit` estimator, the noise, and λ.

The weights' spread is what makes errors larger on new rows than on the training rows. So the gap
between the two mean squared errors measures the epistemic variance, without any model of training.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from sigmahat.core.examples import Examples
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.network import outputs_for
from sigmahat.core.noise import noise_factors
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.influence import Influence
from sigmahat.delta.propagation import Quantity, deviations
from sigmahat.delta.row_matrix import Problem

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
    stds: Tensor,
    validation: Examples,
    training: Examples,
) -> Influence:
    """With the gain and the noise that `validation` asks for, given its epistemic σ `stds`."""
    both, variances = (validation, training.spread(_SAMPLE)), stds.double().square()
    outputs = [outputs_for(module, each.inputs).double() for each in both]
    errors = [
        noise_model.residuals(raw, each.targets.cpu()).square()
        for raw, each in zip(outputs, both, strict=True)
    ]
    units = 1 if noise_model.classifies else errors[0].mean(0).clamp_min(1e-300)
    gain = gain_for(*((each / units).sum(1) for each in (variances, *errors)))
    if factors := influence.noise_factors:
        noise = noise_model.noise_variance(outputs[0])
        further = noise_factors(errors[0], noise, gain * variances)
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


def best_l2(held_out: Problem, logits: Quantity, start: Covariance) -> float:
    """The λ with the lowest predictive loss, on a grid around that of `start`."""
    examples, score = held_out.examples, held_out.likelihood.predictive_nll
    grid = [start.damped(start.l2 * 10 ** (step / 4)) for step in range(-8, 21)]
    outputs, stds = deviations(
        held_out.derivatives, examples.inputs, logits, grid, held_out.chunk_bytes
    )
    targets = examples.targets.cpu()
    losses = [score(outputs, std.double().square(), targets).mean() for std in stds[:, 0]]
    return grid[int(torch.stack(losses).argmin())].l2
