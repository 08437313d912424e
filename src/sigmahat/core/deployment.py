"""A predictor as a plain module. All that its `forward` does can be differentiated and traced, so
it takes no `len` of a batch, and reads no value back from a tensor."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn

from sigmahat.core.calls import predictions_in, whole_call
from sigmahat.core.closeness import are_close
from sigmahat.core.inputs import Inputs, map_inputs, tensors_in
from sigmahat.core.likelihoods import Likelihood, PerPosition
from sigmahat.core.network import duplicate
from sigmahat.core.placement import placed

_TOLERANCE = 0.01  # a GPU may have multiplied with ten bits


class Moments(nn.Module):
    """Its `forward` gives the mean, the epistemic variance and the noise's variance in float64,
    each in the shape of a prediction."""


class Deployed(nn.Module):
    """`mean, std = module(inputs)`"""

    def __init__(self, moments: Moments, total: bool) -> None:
        super().__init__()
        self.moments, self.total = moments, total
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """The error bars are those of evaluation mode, whatever a parent module asks for."""
        return super().train(False)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        mean, variance, noise = self.moments(inputs)
        dtype = next(self.parameters()).dtype
        return mean.to(dtype), root_of(variance + noise if self.total else variance).to(dtype)

    def require_same(self, sample: Inputs, mean: Tensor, std: Tensor) -> None:
        with torch.no_grad():
            found = self(placed(sample, self))
        if not all(are_close(*pair, _TOLERANCE) for pair in zip(found, (mean, std), strict=True)):
            raise ValueError(
                "As a module, this predictor would give other values than predict() does. Its "
                "model must give the same outputs for the same inputs, whatever their batch."
            )


def frozen_copies(networks: Iterable[nn.Module]) -> nn.ModuleList:
    return nn.ModuleList(duplicate(each).requires_grad_(False) for each in networks)


def in_precision_of(network: nn.Module, inputs: Inputs) -> Inputs:
    """A copy, which the network may change."""
    dtype = next(network.parameters()).dtype
    return map_inputs(lambda x: (x.to(dtype) if x.is_floating_point() else x).clone(), inputs)


def raw_outputs(network: nn.Module, inputs: Inputs, likelihood: Likelihood) -> Tensor:
    """[n, width], or as the network gives them if they have pixels or tokens."""
    raw = predictions_in(whole_call(network, in_precision_of(network, inputs)))
    has_positions = isinstance(likelihood, PerPosition)
    return raw if has_positions else raw.reshape(tensors_in(inputs)[0].shape[0], -1)


def mean_of(likelihood: Likelihood, raw: Tensor) -> Tensor:
    return shaped_like(raw, likelihood.mean(raw.flatten(1).double()))


def noise_of(likelihood: Likelihood, raw: Tensor) -> Tensor:
    """In the network's precision: ONNX Runtime has no softplus for float64."""
    return shaped_like(raw, likelihood.noise_variance(raw.flatten(1)).double())


def shaped_like(raw: Tensor, values: Tensor) -> Tensor:
    return values.reshape_as(raw) if raw.ndim > 2 else values


def label_variance(mean: Tensor, variance: Tensor) -> Tensor:
    """The square of `label_noise`."""
    return (mean * (1 - mean) - variance).clamp_min(0)


def root_of(variance: Tensor) -> Tensor:
    """With a finite derivative at zero."""
    return (variance + variance.new_tensor(1e-100)).sqrt()
