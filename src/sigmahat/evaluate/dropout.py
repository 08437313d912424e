"""MC dropout, as a baseline: any model, with dropout in front of its later dense layers."""

from typing import Any

from torch import nn

from sigmahat.core.calls import is_scripted
from sigmahat.core.inputs import Inputs
from sigmahat.core.network import duplicate, outputs_for
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.random_state import seeded
from sigmahat.core.storage import Stored
from sigmahat.core.streamlining import streamlined
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.fitting import Factory
from sigmahat.ensemble.input_dropout import InputDropout
from sigmahat.ensemble.mixture import mixture

RATE, SAMPLES = 0.1, 20


def with_dropout(make_model: Factory) -> Factory:
    """The state dict stays that of the model without it."""
    return lambda: _hooked(make_model(), always=False)


class MonteCarloDropout(Predictor):
    def __init__(self, trained: Ensemble) -> None:
        """`trained` is one network, trained `with_dropout`."""
        self.trained, self.likelihood, self.rows = trained, trained.likelihood, trained.rows

    def stored(self) -> Stored:
        raise TypeError("MC dropout is a baseline, and is not saved. Save its network.")

    def predict(self, inputs: Any) -> Prediction:
        return Prediction.joined(map(self._for_batch, self.rows.inputs(inputs)))

    def _for_batch(self, inputs: Inputs) -> Prediction:
        plain = self.trained.networks[0]
        weight = next(plain.parameters())
        with seeded(0, weight.device):
            network = _hooked(duplicate(streamlined(plain, inputs)), always=True)
            draws = (outputs_for(network, inputs)[None].double() for _ in range(SAMPLES))
            p = mixture(draws, self.likelihood, 0, weight.dtype)
        return p.shaped(self.likelihood, plain, inputs)


def _hooked(model: nn.Module, always: bool) -> nn.Module:
    if is_scripted(model):
        raise TypeError("MC dropout can't add its layers to a script. Leave out torch.jit.")
    owners = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    for layer in [each for each in owners[1:] if isinstance(each, nn.Linear)] or owners[-1:]:
        layer.register_forward_pre_hook(InputDropout(RATE, always))
    return model
