"""The network as a linear model around its trained weights, and the λ that it seems trained with.

Early stopping, dropout, AdamW and noisy steps all hold a network back as a penalty would. In the
GGN's eigenvectors, with gradient g and weights ω, the minimum under a penalty λ lies at ω + δ:

    δₖ = −(gₖ + λωₖ) / (μₖ + λ).

The effective λ is the one whose minimum fits the training rows just as well as the network does.
For a network at a minimum of the usual objective, δ = 0 there, and so it is the training's own λ.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sigmahat.delta.spectrum import Spectrum

_TYPICAL_TAIL = 0.25  # of the K-th eigenvalue: the curvature that a row meets beyond it
_MOST_SHRINKING = 3.0


@dataclass(frozen=True)
class LinearModel:
    """In K + 1 coordinates: the eigenvectors, then the part of the gradient outside them."""

    spectrum: Spectrum
    outside: Tensor
    values: Tensor
    gradient: Tensor
    weights: Tensor

    @classmethod
    def at(cls, spectrum: Spectrum, gradient: Tensor, weights: Tensor) -> "LinearModel":
        vectors = spectrum.vectors
        both = torch.stack([gradient.to(vectors), weights.to(vectors)])
        inside = both @ vectors
        outside = (both[0] - vectors @ inside[0]) * (not spectrum.complete)
        outside = torch.nn.functional.normalize(outside, dim=0, eps=1e-30)
        tail = _TYPICAL_TAIL * spectrum.ceiling(len(spectrum.values))
        coordinates = torch.cat([inside, both @ outside[:, None]], dim=1).double().cpu()
        values = torch.cat([spectrum.values, spectrum.values.new_tensor([tail])])
        return cls(spectrum, outside, values, *coordinates)

    def step(self, l2: float) -> Tensor:
        """δ [K + 1]"""
        return -(self.gradient + l2 * self.weights) / (self.values + l2)

    def in_weights(self, coordinates: Tensor) -> Tensor:
        coordinates = coordinates.to(self.outside)
        return self.spectrum.vectors @ coordinates[:-1] + self.outside * coordinates[-1]

    def effective_l2(self) -> float:
        # Noisy steps also cost training loss, but unlike a penalty they leave the weights as large.
        return min(self._root(self._loss_rise), _MOST_SHRINKING * self._root(self._norm_fall))

    def _loss_rise(self, l2: float) -> Tensor:
        step = self.step(l2)
        return step @ (self.gradient + self.values * step / 2)

    def _norm_fall(self, l2: float) -> Tensor:
        step, determined = self.step(l2), self.values / (self.values + l2)
        return -(determined * step) @ (2 * self.weights + step)

    def _root(self, rising: Callable[[float], Tensor]) -> float:
        """Between what rounding allows and the largest eigenvalue."""
        top = float(self.values[0])
        if not top:
            raise ValueError(
                "The loss is flat: no weight changes the outputs. Check that the model is trained."
            )
        low, high = top * max(1e-12, 10 * torch.finfo(self.outside.dtype).eps), top
        for _ in range(30):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if rising(middle) > 0 else (middle, high)
        return high
