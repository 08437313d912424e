"""The ways in which a network's raw output can stand for a variance."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

VARIANCE_FLOOR = 1e-6

_Elementwise = Callable[[Tensor], Tensor]
HEADS: dict[str, tuple[_Elementwise, _Elementwise]] = {  # the variance, and its derivative
    "softplus": (lambda raw: functional.softplus(raw) + VARIANCE_FLOOR, torch.sigmoid),
    "variance": (lambda raw: raw.clamp_min(VARIANCE_FLOOR**2), torch.ones_like),
    "log_variance": (torch.exp, torch.exp),
    "std": (lambda raw: raw.square().clamp_min(VARIANCE_FLOOR**2), lambda raw: 2 * raw),
    "log_std": (lambda raw: (2 * raw).exp(), lambda raw: 2 * (2 * raw).exp()),
}
