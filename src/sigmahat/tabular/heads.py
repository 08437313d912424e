"""What the networks' raw outputs [networks, n, width] mean: classes, or quantities."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sigmahat.core.examples import Examples
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.prediction import Prediction
from sigmahat.ensemble.mixture import mixture

_POWERS = (1.0, 0.5, 0.25)  # not the logarithm, which has no zero and whose inverse can overflow
_NODES, _WEIGHTS = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(9))
_WEIGHTS /= _WEIGHTS.sum()


class Head(ABC):
    has_linear_path: ClassVar[bool]

    def learnt(self, targets: Tensor) -> Tensor:
        """The targets as the networks learn them."""
        return targets

    @abstractmethod
    def start(self, learnt: Tensor) -> Tensor:
        """The raw outputs [width] to start from."""

    @abstractmethod
    def losses(self, outputs: Tensor, learnt: Tensor) -> Tensor:
        """What training lowers, for each target [networks, n, targets]."""

    @abstractmethod
    def errors(self, outputs: Tensor, learnt: Tensor) -> Tensor:
        """What training is stopped by, on rows that it left out."""

    def sized(self, outputs: Tensor, learnt: Examples) -> "Head":
        """Corrected by the outputs for rows that were left out."""
        return self

    @abstractmethod
    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each network's means, and the variances of the targets around them."""

    def prediction(self, outputs: Tensor) -> Prediction:
        means, noise = self.moments(outputs)
        spread = means.std(0, correction=0)
        return Prediction(means.mean(0), spread, noise.mean(0).sqrt(), spread, spread)


@dataclass(frozen=True)
class Classes(Head):
    likelihood: Likelihood
    count: int
    """Of the logits."""
    has_linear_path = False  # it would fit a rare class's few rows within a few steps

    def start(self, learnt: Tensor) -> Tensor:
        if learnt.ndim == 2:
            return ((learnt.sum(0) + 0.5) / (len(learnt) + 1)).logit()
        return ((learnt.bincount(minlength=self.count) + 0.5) / len(learnt)).log()

    def losses(self, outputs: Tensor, learnt: Tensor) -> Tensor:
        losses = self.likelihood.losses(outputs.flatten(0, 1), learnt.flatten(0, 1))
        return losses.unflatten(0, outputs.shape[:2])

    def errors(self, outputs: Tensor, learnt: Tensor) -> Tensor:
        return self.losses(outputs, learnt)

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        means = self.likelihood.mean(outputs.flatten(0, 1)).view_as(outputs)
        return means, means * (1 - means)

    def prediction(self, outputs: Tensor) -> Prediction:
        return mixture([outputs], self.likelihood, 0, outputs.dtype)


@dataclass(frozen=True)
class Quantities(Head):
    """D means and D log deviations, of a power of each target's height above its floor."""

    floors: list[float | None]
    powers: list[float]
    centres: list[float]
    scales: list[float]
    factors: list[float]
    """Multiply the deviations, which the training rows make too small."""
    has_linear_path = True

    @classmethod
    def fit(cls, targets: Tensor, floors: Sequence[float | None]) -> "Quantities":
        """A target with a floor, as a price has, takes the power that leaves it least skewed."""
        fields = []
        for column, floor in zip(targets.double().T, floors, strict=True):
            column = column[~column.isnan()]
            heights = column if floor is None else (column - floor).clamp_min(0)
            power = 1.0 if floor is None else min(_POWERS, key=lambda p: _skew(heights**p))
            moved = heights**power
            fields.append((floor, power, float(moved.mean()), float(moved.std()) or 1, 1.0))
        return cls(*map(list, zip(*fields, strict=True)))

    def learnt(self, targets: Tensor) -> Tensor:
        floors, powers, centres, scales, _ = self._tensors()
        return ((self._raised(targets - floors, powers) - centres) / scales).float()

    def start(self, learnt: Tensor) -> Tensor:
        return learnt.new_tensor([0, -1]).repeat_interleave(learnt.shape[1])

    def losses(self, outputs: Tensor, learnt: Tensor) -> Tensor:
        """β-NLL at β = ½, so that noisy rows still shape the mean."""
        mean, log_std = _halves(outputs)
        std = log_std.exp()
        weights = (std / std.mean(1, keepdim=True)).detach()
        return weights * (((learnt - mean) / std).square() / 2 + log_std)

    def errors(self, outputs: Tensor, learnt: Tensor) -> Tensor:
        mean = _halves(outputs)[0]
        return functional.smooth_l1_loss(mean, learnt.to(mean), reduction="none", beta=0.5)

    def sized(self, outputs: Tensor, learnt: Examples) -> "Quantities":
        mean, log_std = _halves(outputs)
        # By the mean distance, which a few outliers move less than they do the mean square.
        distances, weights = ((learnt.targets - mean).abs() / log_std.exp()).mean(0), learnt.weights
        assert weights is not None
        distance = (distances * weights).sum(0) / weights.sum(0)
        return replace(self, factors=(distance * (np.pi / 2) ** 0.5).tolist())

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each network's normal is taken back to the targets' scale by quadrature."""
        floors, powers, centres, scales, factors = self._tensors().to(outputs.device)
        nodes, weights = (each.to(outputs.device).view(-1, 1, 1, 1) for each in (_NODES, _WEIGHTS))
        mean, log_std = _halves(outputs)
        draws = mean + factors * log_std.exp() * nodes
        values = floors + self._raised(centres + scales * draws, 1 / powers)
        means = (weights * values).sum(0)
        return means, (weights * (values - means).square()).sum(0) + 1e-18

    def _tensors(self) -> Tensor:
        fields = vars(self) | {"floors": [floor or 0.0 for floor in self.floors]}
        return torch.tensor(list(fields.values()), dtype=torch.float64)

    def _raised(self, heights: Tensor, powers: Tensor) -> Tensor:
        """Never quite zero above a floor, as a count's mean must not be."""
        free = torch.tensor([floor is None for floor in self.floors], device=heights.device)
        return heights.where(free, (heights.clamp_min(0) ** powers).clamp_min(1e-9))


def _halves(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = outputs.chunk(2, -1)
    return mean, log_std.clamp(-9, 2)


def _skew(values: Tensor) -> float:
    return abs(float((((values - values.mean()) / values.std()) ** 3).mean()))
