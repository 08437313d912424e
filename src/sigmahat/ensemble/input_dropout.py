"""Dropout as a hook in front of a layer, which leaves a model's state dict as it is."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class InputDropout:
    rate: float
    always: bool
    """Whether it also drops in evaluation mode."""

    def __call__(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not (inputs and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point()):
            return None
        return torch.dropout(inputs[0], self.rate, self.always or layer.training), *inputs[1:]
