"""The noise of a regression, from the errors on rows that the networks were not trained on."""

import torch
from torch import Tensor

_LEAST_SHARE = 0.25  # of the errors' variance, however wide the epistemic part


def noise_factors(
    squared_errors: Tensor, noise: Tensor, epistemic: Tensor, weights: Tensor | None = None
) -> Tensor:
    """What multiplies each output's `noise` variance so that, with the `epistemic` variance, the
    errors have unit size. All are [n, D], and the result is [D]."""
    squared_errors, noise, epistemic = (e.double() for e in (squared_errors, noise, epistemic))
    if weights is not None:
        if not weights.any(0).all():
            raise ValueError("A target is missing in all the rows that set its noise. Pass noise=.")
        squared_errors = squared_errors * weights / weights.mean(0)
    high = (squared_errors / noise).mean(0)
    if not high.all():
        raise ValueError("The residuals are all zero, so they show no noise. Pass noise=.")
    low = _LEAST_SHARE * high
    for _ in range(20):
        middle = (low * high).sqrt()
        too_narrow = (squared_errors / (middle * noise + epistemic)).mean(0) > 1
        low, high = torch.where(too_narrow, middle, low), torch.where(too_narrow, high, middle)
    return high
