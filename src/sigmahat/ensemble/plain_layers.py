"""A few inputs through networks that are plain sequences of torch's own layers.

Calling a module, and checking that members are alike, takes longer than such a small product does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.inputs import Inputs
from sigmahat.core.torch_internals import (
    children_of,
    forward_hooks_of,
    has_global_hooks,
    own_weights,
)

_MOST_MEMBERS, _MOST_ROWS = 16, 128
_LAYERS = {nn.Linear, nn.Flatten, nn.Identity, nn.Dropout, nn.LayerNorm, nn.BatchNorm1d}
_LAYERS |= {nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU}
_WITH_IMAGES = _LAYERS | {nn.Conv2d, nn.MaxPool2d, nn.BatchNorm2d}
_FEW_IMAGES = 8  # for more, pooling early saves more


def plain_outputs(networks: Sequence[nn.Module], inputs: Inputs) -> Tensor | None:
    """[members, n, width], or None if this is not such a case."""
    if not (isinstance(inputs, Tensor) and inputs.is_cpu and inputs.ndim > 1) or has_global_hooks():
        return None
    if (count := inputs.shape[0]) > _MOST_ROWS or len(networks) > _MOST_MEMBERS:
        return None
    kinds, values = _WITH_IMAGES if count < _FEW_IMAGES else _LAYERS, []
    try:
        with torch.inference_mode():
            for network in networks:  # a first layer may change its input in place
                values.append(_through(network, inputs.clone(), kinds))
        return torch.stack(values).view(len(values), count, -1)
    except (NotImplementedError, RuntimeError, ValueError, LookupError):
        return None  # the general way converts such inputs, or says what is wrong with them


def _through(layer: Any, values: Tensor, kinds: set[type[nn.Module]]) -> Tensor:
    own, kind = vars(layer), type(layer)
    if own["training"] or any(forward_hooks_of(layer)) or "forward" in own:
        raise NotImplementedError
    weights = own_weights(layer)
    if (weight := weights.get("weight")) is not None and not weight.is_cpu:
        raise NotImplementedError
    if kind is nn.Linear:
        return nn.functional.linear(values, weights["weight"], weights["bias"])
    if kind is nn.Sequential:
        for child in children_of(layer).values():
            values = _through(child, values, kinds)
        return values
    if kind not in kinds:
        raise NotImplementedError
    return layer.forward(values)
