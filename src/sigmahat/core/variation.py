"""How a predictor's means would vary together over many rows. Every method has its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sigmahat.core.deployment import Moments
from sigmahat.core.inputs import Inputs, padded
from sigmahat.core.likelihoods import Likelihood

Function = Callable[..., Tensor]
"""Of the predicted means for each set of inputs."""
SKETCH_WIDTH = 128
_STRIDE = 13  # between the places of a deviation's outputs in a sketch


class Estimate(NamedTuple):
    value: Tensor
    std: Tensor
    """Epistemic, and of the same shape."""


class Variation(ABC):
    @abstractmethod
    def means(self, batch: Inputs) -> Tensor:
        """As `predict` gives them, but in float64."""

    @abstractmethod
    def variance(self, function: Function, inputs: Sequence[Iterable[Inputs]]) -> Tensor:
        """Of each of the function's values. Each set of inputs may be read several times."""

    @abstractmethod
    def sketch(self, batch: Inputs) -> Tensor:
        """[n, SKETCH_WIDTH]. The product of two rows estimates the covariance of their means,
        summed over the outputs, each in its `sketch_unit`."""

    @abstractmethod
    def moments(self, sample: Inputs) -> Moments:
        """The same method as a module, with copies of its networks."""

    def all_means(self, batches: Iterable[Inputs]) -> Tensor:
        return padded(list(map(self.means, batches)))

    def estimate(self, function: Function, inputs: Sequence[Iterable[Inputs]]) -> Estimate:
        checked = _checked(function)
        with torch.no_grad():
            value = checked(*map(self.all_means, inputs))
        if not value.isfinite().all():
            raise ValueError("The function gives NaN or infinity for the predicted means.")
        if not (variance := self.variance(checked, inputs)).isfinite().all():
            raise ValueError(
                "The function or its derivative is NaN or infinite within the error bars of the "
                "means. Look for a logarithm, a root or a division that reaches zero."
            )
        return Estimate(value, variance.sqrt())


def _checked(function: Function) -> Function:
    def checked(*means: Tensor) -> Tensor:
        values = function(*(each.clone() for each in means))  # it may change them in place
        if isinstance(values, tuple | list):
            raise TypeError("The function must return one tensor. Join several with torch.stack.")
        return torch.as_tensor(values, dtype=torch.float64)

    return checked


def sketch_unit(likelihood: Likelihood, raw: Tensor) -> Tensor | float:
    """Probabilities need none. Other means go by their noise, so that their own units cancel."""
    return 1.0 if likelihood.classifies else likelihood.noise_variance(raw).sqrt().clamp_min(1e-30)


def sketched(deviations: Iterable[Tensor]) -> Tensor:
    """Fold deviations [n, outputs] into one sketch. Random signs cancel what they share by chance,
    and are the same for every batch."""
    total = None
    for number, each in enumerate(deviations):
        outputs, generator = each.shape[1], torch.Generator().manual_seed(number)
        signs = 2.0 * torch.randint(2, (outputs,), generator=generator) - 1
        places = (number + _STRIDE * torch.arange(outputs)) % SKETCH_WIDTH
        total = torch.zeros(len(each), SKETCH_WIDTH) if total is None else total
        total.index_add_(1, places, each.to(total) * signs)
    assert total is not None
    return total
