"""The prediction of several networks together: an equal mixture of theirs."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from sigmahat.core.dead_units import streamlined
from sigmahat.core.examples import Inputs
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.modes import exact_arithmetic
from sigmahat.core.network import outputs_for
from sigmahat.core.prediction import Prediction
from sigmahat.core.spread import RunningSpread
from sigmahat.ensemble.members import Member


def member_outputs(
    members: Sequence[Member], networks: Sequence[nn.Module], inputs: Inputs
) -> Iterator[Tensor]:
    """Each member's raw outputs [n, width] in turn, in float64."""
    shape = None
    for member, network in zip(members, networks, strict=True):
        with exact_arithmetic():
            outputs = outputs_for(streamlined(network, inputs), inputs)
        if not outputs.isfinite().all():
            raise FloatingPointError(
                f"Member {member.index} gives NaN or infinity. Check that these inputs are "
                "scaled like the training data."
            )
        if (shape := shape or outputs.shape) != outputs.shape:
            raise ValueError(
                f"Member {member.index} has {outputs.shape[1]} outputs and the first has "
                f"{shape[1]}. Give all members the same outputs."
            )
        yield outputs.double()


def mixture(
    outputs: Iterable[Tensor], likelihood: Likelihood, ddof: int, dtype: torch.dtype
) -> Prediction:
    """The spread of the means is epistemic, and the mean of the variances aleatoric."""
    means, noise, entropy = RunningSpread(), torch.zeros(()), torch.zeros(())
    for raw in outputs:
        means.add(mean := likelihood.mean(raw))
        noise = noise + likelihood.noise_variance(raw)
        entropy = entropy + (likelihood.entropy(mean) if likelihood.classifies else 0)
    spread, information = means.std(ddof).to(dtype), None
    if likelihood.classifies:
        information = (
            (likelihood.entropy(means.mean) - entropy / means.count).clamp_min(0).to(dtype)
        )
    aleatoric = (noise / means.count).sqrt().to(dtype)
    return Prediction(means.mean.to(dtype), spread, aleatoric, spread, spread, information)
