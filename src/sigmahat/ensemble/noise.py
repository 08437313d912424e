"""An ensemble's noise, from errors on rows that its networks have not fitted.

The training residuals won't do: a network that overfits leaves next to none.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from sigmahat.core.examples import Batches
from sigmahat.core.inputs import Inputs
from sigmahat.core.likelihoods import Gaussian, Normal
from sigmahat.core.noise import noise_factors
from sigmahat.core.prediction import Prediction
from sigmahat.core.targets import weights_of
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.training import Training
from sigmahat.ensemble.tuning import predict_held_out

_FOLDS = 5


def cross_validated(training: Training, seed: int) -> Gaussian:
    """From pairs of pilots, so that it is the same for any number of members."""
    if (rows := len(training.setup.examples)) < 2:
        raise ValueError("One row shows no noise. Pass noise=.")
    l2 = training.recipe.l2 or 0.0  # a user's own training takes no notice of it
    p, targets, weights = predict_held_out(training, [l2], min(_FOLDS, rows), 2, seed)[l2]
    return _gaussian((targets - p.mean).square(), p.epistemic_std.square(), weights)


def out_of_bag(
    members: Sequence[Member], outputs_for: Callable[[Inputs], Iterable[Tensor]], data: Batches
) -> Gaussian:
    """From each replicate's outputs for the rows that its resample lacks."""
    every = torch.ones(len(data), 1, dtype=torch.bool)
    lacking = [every.index_fill(0, each.rows(len(data), data.groups), False) for each in members]
    parts = []
    for span, batch in data.pieces():
        targets = batch.targets.cpu().double()
        weights = weights_of(batch, Gaussian()).cpu().double()
        counts, sums, squares = (torch.zeros_like(targets) for _ in range(3))
        for unseen, means in zip(lacking, outputs_for(batch.inputs), strict=True):
            errors = (targets - means) * unseen[span]
            counts, sums, squares = counts + unseen[span], sums + errors, squares + errors.square()
        parts.append(torch.stack([counts, sums, squares, weights])[:, counts[:, 0] > 0])
    counts, sums, squares, weights = torch.cat(parts, dim=1)
    if not len(counts):
        raise ValueError("Every replicate drew every row, so none shows the noise. Pass noise=.")
    spread = (squares - sums.square() / counts).sum(0) / (counts - 1).sum(0).clamp_min(1)
    return _gaussian((sums / counts).square(), spread.clamp_min(0) * (1 + 1 / counts), weights)


def held_out(likelihood: Normal, predict: Callable[[Inputs], Prediction], data: Batches) -> Normal:
    """From validation rows. The predictions are under this `likelihood`."""
    parts = []
    for batch in data.each():
        p, weights = predict(batch.inputs), weights_of(batch, likelihood).cpu()
        spreads = batch.targets.cpu() - p.mean, p.aleatoric_std, p.epistemic_std
        parts.append(torch.stack([*(each.double().square() for each in spreads), weights.double()]))
    return likelihood.widened(noise_factors(*torch.cat(parts, dim=1)))


def _gaussian(squared_errors: Tensor, epistemic: Tensor, weights: Tensor) -> Gaussian:
    factors = noise_factors(squared_errors, torch.ones_like(epistemic), epistemic, weights)
    return Gaussian().widened(factors)
