"""The shortcuts that are worth finding for one pass over some inputs."""

from torch import nn

from sigmahat.core.dead_units import shrink
from sigmahat.core.early_pooling import pooling_early
from sigmahat.core.examples import Inputs, probe_of, row_count
from sigmahat.core.network import use_channels_last

_WORTH_TRACING = 10**8  # rows × weights, below which a pass is quicker than tracing the graph
_WORTH_POOLING_EARLY = 8  # rows


def streamlined(module: nn.Module, inputs: Inputs) -> nn.Module:
    """The quickest equivalent of the module for one pass over `inputs`."""
    if (rows := row_count(inputs)) < _WORTH_POOLING_EARLY:
        return module
    probe, weights = probe_of(inputs), sum(weight.numel() for weight in module.parameters())
    if rows * weights >= _WORTH_TRACING:
        if shrunk := shrink(module, probe):
            module = shrunk.module
        else:
            use_channels_last(module, probe)
    return pooling_early(module, probe)
