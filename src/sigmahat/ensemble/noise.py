"""An ensemble's noise, from errors on rows that its networks have not fitted.

The training residuals won't do: a network that overfits leaves next to none.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sigmahat.core.likelihoods import Gaussian, Normal
from sigmahat.core.noise import noise_factors
from sigmahat.core.prediction import Prediction
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.training import Training
from sigmahat.ensemble.tuning import predict_held_out

_FOLDS = 5


def cross_validated(training: Training, seed: int) -> Gaussian:
    """From pairs of pilots, so that it is the same for any number of members."""
    if (rows := len(training.setup.examples)) < 2:
        raise ValueError("One row shows no noise. Pass noise=.")
    l2 = training.recipe.l2 or 0.0  # a user's own training takes no notice of it
    held = predict_held_out(training, [l2], min(_FOLDS, rows), 2, seed)[l2]
    return _gaussian((held.targets - held.mean).square(), held.epistemic_std.square())


def out_of_bag(members: Sequence[Member], outputs: Iterable[Tensor], targets: Tensor) -> Gaussian:
    """From each replicate's `outputs` for the rows that its resample lacks."""
    targets = targets.cpu().double()
    counts, sums, squares = (torch.zeros_like(targets) for _ in range(3))
    for member, means in zip(members, outputs, strict=True):
        unseen = torch.ones_like(targets).index_fill_(0, member.rows(len(targets)), 0)
        errors = (targets - means) * unseen
        counts, sums, squares = counts + unseen, sums + errors, squares + errors.square()
    if not (left_out := counts[:, 0] > 0).any():
        raise ValueError("Every replicate drew every row, so none shows the noise. Pass noise=.")
    counts, sums, squares = counts[left_out], sums[left_out], squares[left_out]
    spread = (squares - sums.square() / counts).sum(0) / (counts - 1).sum(0).clamp_min(1)
    return _gaussian((sums / counts).square(), spread.clamp_min(0) * (1 + 1 / counts))


def held_out(likelihood: Normal, p: Prediction, targets: Tensor) -> Normal:
    """`p` is for validation rows, under this `likelihood`."""
    variances = p.aleatoric_std.square(), p.epistemic_std.square()
    return likelihood.widened(noise_factors((targets.cpu() - p.mean).square(), *variances))


def _gaussian(squared_errors: Tensor, epistemic: Tensor) -> Gaussian:
    return Gaussian().widened(noise_factors(squared_errors, torch.ones_like(epistemic), epistemic))
