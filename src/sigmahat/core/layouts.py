"""Convolutions and pooling are much faster with the channels last in memory. But `Tensor.view`
rejects that layout, and `flatten` copies it, so that a write to the result is lost."""

import torch
from torch import nn

from sigmahat.core.inputs import Inputs
from sigmahat.core.modes import evaluating
from sigmahat.core.network import duplicate
from sigmahat.core.trials import behave_alike, verdict


def use_channels_last(module: nn.Module, probe: Inputs) -> None:
    """If the module computes the same with it."""
    if gains_from_channels_last(module, probe):
        with_channels_last(module)


def gains_from_channels_last(module: nn.Module, probe: Inputs) -> bool:
    """A module in training must suit it in both modes, since it keeps its layout afterwards."""
    filters = (weight for weight in module.parameters() if weight.ndim == 4)
    already = all(weight.stride()[1::2] == (1, weight.shape[1]) for weight in filters)
    if already or not any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
        return False
    with evaluating(module):
        suits = verdict(_is_the_same, module, probe)
    return suits and verdict(_is_the_same, module, probe)


def with_channels_last(module: nn.Module) -> nn.Module:
    """Changes it in place."""
    for weight in module.parameters():
        if weight.ndim == 4:
            laid_out = torch.empty_like(weight, memory_format=torch.channels_last)
            weight.data = laid_out.copy_(weight.data)
    return module


def _is_the_same(module: nn.Module, probe: Inputs) -> bool:
    plain = duplicate(module) if module.training else module
    changed = with_channels_last(duplicate(module))
    return behave_alike(plain, changed, probe, gradients=module.training)
