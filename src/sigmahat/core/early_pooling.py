"""Run a module's convolutions, ReLUs and 2 × 2 max-pools as the same function with less work.

A convolution is put off until its use is known. If that is pooling, the bias and the ReLU follow
the pooling, on a quarter of the values, and a border that pooling would discard is never computed.
The module's own `forward` still runs at every call, so it may branch or draw as it likes.
"""

from torch import Tensor, nn

from sigmahat.core.calls import is_scripted
from sigmahat.core.deferred import Deferring, Unfollowable
from sigmahat.core.inputs import Inputs
from sigmahat.core.modes import differentiating
from sigmahat.core.network import call, duplicate
from sigmahat.core.trials import behave_alike, verdict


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
            mode.require_views_unwritten()
        except Unfollowable:
            self.pays, self._given_up = False, True
            return call(self.module, inputs)
        # A result that is used twice, as by a skip connection, would be computed twice.
        self.pays = any(map(any, mode.runs)) and max(map(len, mode.runs)) == 1
        return outputs


def pooling_early(module: nn.Module, probe: Inputs) -> nn.Module:
    """The module, wrapped if that saves work and gives its outputs and gradient on `probe`."""
    if is_scripted(module) or not any(weight.ndim == 4 for weight in module.parameters()):
        return module
    return EarlyPooling(module) if verdict(_pays_and_is_right, module, probe) else module


def _pays_and_is_right(module: nn.Module, probe: Inputs) -> bool:
    with differentiating():
        plain, trial = duplicate(module), EarlyPooling(duplicate(module))
    return behave_alike(plain, trial, probe, gradients=True) and trial.pays
