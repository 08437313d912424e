"""A multilayer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from sigmahat.models.initialisation import initialise


def mlp(
    input_shape: Sequence[int],
    outputs: int,
    hidden: int | Sequence[int] = (32,),
    init: str = "torch",
) -> nn.Module:
    widths = [math.prod(input_shape), *([hidden] if isinstance(hidden, int) else hidden)]
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return initialise(nn.Sequential(*layers, nn.Linear(widths[-1], outputs)), init)
