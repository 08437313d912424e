"""A second opinion on the left-out errors of a regression network that fits every training row.

Leaving a row out of the linear model does not take it out of the features, which have learnt its
target too. In a network that interpolates, that can hide nearly all of the error. The same
architecture with its weights shuffled has features that know nothing of the targets, so kernel
ridge regression on those has honest left-out errors, and of about the network's size.
"""

import torch
from torch import Tensor

from sigmahat.core.network import duplicate, trainable
from sigmahat.delta.derivatives import Derivatives
from sigmahat.delta.problem import Problem

# Chosen on networks that were trained to various depths on design data.
_LEVERAGES = 0.75, 0.9  # mean leverages, at which the second opinion starts to count and prevails
_PLAUSIBLE = 1.6, 2.0  # an interpolating network's squared error over the best ridge's
_MOST_ROWS = 1000


def error_corrections(problem: Problem, leverage: float, left_out: Tensor) -> tuple[Tensor, float]:
    """What multiplies each output's squared left-out errors, whose means are `left_out`, and one
    factor for all the outputs together."""
    weight = min(1.0, (leverage - _LEVERAGES[0]) / (_LEVERAGES[1] - _LEVERAGES[0]))
    if weight <= 0 or len(problem.examples) < 10 or problem.is_uneven:
        return torch.ones_like(left_out), 1.0
    ridge, variance = _ridge_errors(problem)
    ratios = left_out.cpu() / ridge
    # Where even random features explain most of the targets, learnt ones can do much better.
    trust = (2 * ridge / variance).clamp_max(1).where(ratios < _PLAUSIBLE[0], 1)
    factors = (ratios.clamp(*_PLAUSIBLE) / ratios) ** (weight * trust)
    factors = factors.where((ratios > 0) & ratios.isfinite(), 1)
    together = float((factors.log() @ variance / variance.sum()).nan_to_num().exp())
    return factors.to(left_out), together


def _ridge_errors(problem: Problem) -> tuple[Tensor, Tensor]:
    """Each output's least mean squared left-out error over all penalties, and its variance."""
    own = problem.derivatives
    cost = 5 * own.activation_bytes + own.row_floats * own.dtype.itemsize
    sample = problem.examples.sample.spread(
        max(10, min(_MOST_ROWS, 4 * problem.chunk_bytes // cost))
    )
    shuffled, generator = duplicate(own.module), torch.Generator().manual_seed(0)
    for weight in trainable(shuffled).values():
        order = torch.randperm(weight.numel(), generator=generator).to(weight.device)
        weight.data.copy_(weight.detach().flatten()[order].view(weight.shape))
    outputs, pullback = Derivatives(shuffled, own.probe, own.path).at(sample.inputs)
    rows = pullback(torch.ones_like(outputs)[None])
    values, vectors = torch.linalg.eigh(rows.kernel(rows).double().cpu())
    targets = sample.targets.cpu().double()
    along = vectors.T @ (targets - targets.mean(0))
    errors = []
    for penalty in values[-1] * torch.logspace(-6, 1, 15):
        inverse = (values.clamp_min(0) + penalty).reciprocal()[:, None]
        errors.append((vectors @ (inverse * along) / (vectors.square() @ inverse)).square().mean(0))
    return torch.stack(errors).amin(0), targets.var(0)
