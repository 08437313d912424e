"""The prediction of several networks together: an equal mixture of theirs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.prediction import Prediction
from sigmahat.core.probabilities import LARGEST_STD, label_noise
from sigmahat.core.spread import RunningSpread


def mixture(
    blocks: Iterable[Tensor],
    likelihood: Likelihood,
    ddof: int,
    dtype: torch.dtype,
    bounded: bool = True,
) -> Prediction:
    """From raw outputs [some members, n, width]. The spread of the means is epistemic, and the
    mean of the variances aleatoric. Unless `bounded`, the divisor can take a probability's σ
    past a half."""
    means, outputs = RunningSpread(), RunningSpread()
    total: Any = None  # of the members' entropies, or of their noise variances
    for raw in blocks:
        if likelihood.needs_outputs:
            outputs.add_all(raw)
        means.add_all(mean := likelihood.mean(raw).contiguous())
        if likelihood.classifies:
            own = likelihood.entropy(mean.flatten(0, 1)).view(raw.shape[:2])
        else:
            own = likelihood.noise_variance(raw)
        total = own.sum(0) if total is None else total.add_(own.sum(0))
    spread, typical, information = means.std(ddof), total.div_(means.count), None
    if likelihood.classifies:
        spread = spread.clamp_max_(LARGEST_STD) if bounded else spread
        aleatoric = label_noise(means.mean, spread if bounded else means.std(0))
        information = likelihood.entropy(means.mean).sub_(typical).clamp_min_(0).to(dtype)
    else:
        aleatoric = typical.sqrt_()
    spread, aleatoric = spread.to(dtype), aleatoric.to(dtype)
    kept = outputs.mean if outputs.count else None
    return Prediction(means.mean.to(dtype), spread, aleatoric, spread, spread, information, kept)
