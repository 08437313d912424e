"""Layers such as `nn.LazyLinear`, which have no weights until they meet inputs or a state dict."""

from collections.abc import Callable

import torch
from torch import nn

from sigmahat.core.inputs import Inputs, probe_of
from sigmahat.core.modes import evaluating
from sigmahat.core.network import call, duplicate, lazy_names, placed


def shaped_by(inputs: Inputs, make_model: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    """A factory whose models have drawn all their weights by the time that it returns."""

    def make_shaped_model() -> nn.Module:
        model = make_model()
        if isinstance(model, nn.Module) and lazy_names(model):
            # Placing may try the model out, which would draw its weights from another seed.
            probe = placed(probe_of(inputs), duplicate(model))
            with torch.no_grad(), evaluating(model):
                call(model, probe)
        return model

    return make_shaped_model
