"""Run a module's convolutions, ReLUs and 2 × 2 max-pools as the same function with less work.

A convolution is put off until its use is known. If that is pooling, the bias and the ReLU follow
the pooling, on a quarter of the values, and a border that pooling would discard is never computed.
The module's own `forward` still runs at every call, so it may branch or draw as it likes.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sigmahat.core.deferred import Deferring, Unfollowable
from sigmahat.core.examples import Inputs, map_inputs, tensors_in
from sigmahat.core.modes import differentiating, evaluating
from sigmahat.core.network import call, duplicate, gradient_of, placed, trainable

_verdicts: WeakKeyDictionary[nn.Module, dict[Any, bool]] = WeakKeyDictionary()


class EarlyPooling(nn.Module):
    """Shares its weights with the module that it wraps."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self.pays = self._given_up = False

    def forward(self, inputs: Inputs, /) -> Tensor:
        if self._given_up:
            return call(self.module, inputs)
        try:
            with Deferring() as mode:
                outputs = call(self.module, inputs)
        except Unfollowable:
            self.pays, self._given_up = False, True
            return call(self.module, inputs)
        # A result that is used twice, as by a skip connection, would be computed twice.
        self.pays = any(map(any, mode.runs)) and max(map(len, mode.runs)) == 1
        return outputs


def pooling_early(module: nn.Module, probe: Inputs) -> nn.Module:
    """The module, wrapped if that saves work and gives its outputs and gradient on `probe`."""
    if not any(weight.ndim == 4 for weight in module.parameters()):
        return module
    case = module.training, *(tensor.shape for tensor in tensors_in(probe))
    if case not in (verdicts := _verdicts.setdefault(module, {})):
        verdicts[case] = _pays_and_is_right(module, probe)
    return EarlyPooling(module) if verdicts[case] else module


def _pays_and_is_right(module: nn.Module, probe: Inputs) -> bool:
    trial, probe = EarlyPooling(duplicate(module)), placed(probe, module)
    device = next(module.parameters()).device
    try:
        with differentiating(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            with evaluating(trial):
                results, expected = _results(trial, probe), _results(trial.module, probe)
            if module.training:  # which may take another way through it
                _results(trial, probe)
    except Exception:  # the user's forward met a stand-in, which can fail in any way
        return False
    same = all((a - b).norm() <= 1e-3 * b.norm() for a, b in zip(results, expected, strict=True))
    return same and trial.pays


def _results(module: nn.Module, probe: Inputs) -> tuple[Tensor, Tensor]:
    outputs = call(module, map_inputs(torch.clone, probe))
    return outputs, gradient_of(outputs.square().sum(), trainable(module).values())
