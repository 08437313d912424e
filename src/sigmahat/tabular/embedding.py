"""Each number as a robustly scaled value, and as ramps between its quantiles.

The ramps are the piecewise linear encoding of Gorishniy et al.: with them a network can follow a
step as a tree does. The scaling and its smooth clipping are those of Holzmüller et al.'s RealMLP.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MOST_RAMPS, _RAMPS_IN_ALL = 32, 400
_RAMP_HEIGHT = 0.35  # beside 1 for a category, so that smooth fits are found first
_ROWS_PER_RAMP, _ROWS_FOR_FULL_HEIGHT = 20, 1000  # or a small table would be learnt by heart
_CLIP = 3.0
_SAMPLE = 20_000


class Embedding(NamedTuple):
    """Feature j is a function of input `source[j]`. The scaled values come first."""

    source: Tensor
    slope: Tensor
    offset: Tensor
    """With the slope, what puts a ramp between 0 and 1, or scales a value."""
    heights: Tensor
    """One for each ramp. An input with two values, such as a category's, is a single ramp."""
    mean: Tensor

    @classmethod
    def fit(cls, inputs: Tensor) -> "Embedding":
        columns = inputs.double().numpy().T
        kinds = [min(len(np.unique(column)), 3) for column in columns]
        count = min(
            _MOST_RAMPS, _RAMPS_IN_ALL // max(1, kinds.count(3)), len(inputs) // _ROWS_PER_RAMP
        )
        height = _RAMP_HEIGHT * min(1, len(inputs) / _ROWS_FOR_FULL_HEIGHT) ** 0.5
        values, ramps = [], []
        for at, (column, kind) in enumerate(zip(columns, kinds, strict=True)):
            if kind == 2:
                ramps.append((at, column.min(), np.ptp(column), 1.0))
            elif kind == 3:
                low, median, high = np.quantile(column, [0.25, 0.5, 0.75])
                values.append((at, median, max((high - low) / 1.35, column.std() / 2), 1.0))
                knots = np.quantile(column, np.linspace(0, 1, count + 1), method="nearest")
                knots = np.unique(knots)
                steps = zip(knots, np.diff(knots), strict=False)
                ramps += [(at, start, width, height) for start, width in steps]
        if not values + ramps:
            raise ValueError("Every input is the same in all rows, so there is nothing to learn.")
        source, start, width, heights = torch.tensor(values + ramps, dtype=torch.float64).T
        plain = cls(source.long(), 1 / width, -start / width, heights[len(values) :], 0 * width)
        return plain._replace(mean=plain(inputs[:: 1 + len(inputs) // _SAMPLE].double()).mean(0))

    def __call__(self, inputs: Tensor) -> Tensor:
        """From [n, inputs] to [n, features]. All are bounded, however far out an input lies."""
        features = inputs.gather(1, self.source.expand(inputs.shape[0], -1))
        features.mul_(self.slope).add_(self.offset)
        values = features[:, : self.value_count].clamp(-1e6, 1e6)
        values = values * (1 + (values / _CLIP).square()).rsqrt()
        ramps = features[:, self.value_count :].clamp(0, 1).mul_(self.heights)
        return torch.cat([values, ramps], 1).sub_(self.mean)

    @property
    def value_count(self) -> int:
        return len(self.source) - len(self.heights)

    @property
    def families(self) -> Tensor:
        """A number for each feature, which the ramps of one input share."""
        is_ramp = torch.arange(len(self.source)) >= self.value_count
        return (2 * self.source + is_ramp).unique(return_inverse=True)[1]

    def single(self) -> "Embedding":
        """In float32, for training."""
        return Embedding(self.source, *(part.float() for part in self[1:]))
