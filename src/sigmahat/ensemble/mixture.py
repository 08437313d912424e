"""The prediction of several networks together: an equal mixture of theirs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.prediction import Prediction
from sigmahat.core.spread import RunningSpread


def mixture(
    blocks: Iterable[Tensor], likelihood: Likelihood, ddof: int, dtype: torch.dtype
) -> Prediction:
    """From raw outputs [some members, n, width]. The spread of the means is epistemic, and the
    mean of the variances aleatoric."""
    means, noise, entropy = RunningSpread(), torch.zeros(()), torch.zeros(())
    for raw in blocks:
        means.add_all(mean := likelihood.mean(raw).contiguous())
        if likelihood.classifies:
            entropy = entropy + likelihood.entropy(mean.flatten(0, 1)).view(len(raw), -1).sum(0)
        else:
            noise = noise + likelihood.noise_variance(raw).sum(0)
    spread, noise, information = means.std(ddof).to(dtype), noise / means.count, None
    if likelihood.classifies:  # a label's variance is p(1 − p) in all
        noise = (means.mean * (1 - means.mean) - means.std(0).square()).clamp_min(0)
        information = (likelihood.entropy(means.mean) - entropy / means.count).clamp_min(0)
        information = information.to(dtype)
    aleatoric = noise.sqrt().to(dtype)
    return Prediction(means.mean.to(dtype), spread, aleatoric, spread, spread, information)
