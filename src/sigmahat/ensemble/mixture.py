"""The prediction of several networks together: an equal mixture of theirs."""

from collections.abc import Iterable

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
    means, noise, entropy = RunningSpread(), torch.zeros(()), torch.zeros(())
    outputs = RunningSpread()
    for raw in blocks:
        if likelihood.needs_outputs:
            outputs.add_all(raw)
        means.add_all(mean := likelihood.mean(raw).contiguous())
        if likelihood.classifies:
            entropy = entropy + likelihood.entropy(mean.flatten(0, 1)).view(len(raw), -1).sum(0)
        else:
            noise = noise + likelihood.noise_variance(raw).sum(0)
    spread, aleatoric, information = means.std(ddof), (noise / means.count).sqrt(), None
    if likelihood.classifies:
        spread = spread.clamp_max(LARGEST_STD) if bounded else spread
        aleatoric = label_noise(means.mean, spread if bounded else means.std(0))
        information = (likelihood.entropy(means.mean) - entropy / means.count).clamp_min(0)
        information = information.to(dtype)
    spread, aleatoric = spread.to(dtype), aleatoric.to(dtype)
    kept = outputs.mean if outputs.count else None
    return Prediction(means.mean.to(dtype), spread, aleatoric, spread, spread, information, kept)
