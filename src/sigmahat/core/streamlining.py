"""The shortcuts that are worth finding for one pass over some inputs."""

from torch import nn

from sigmahat.core.dead_units import shrink
from sigmahat.core.early_pooling import pooling_early
from sigmahat.core.inputs import Inputs, probe_of, row_count
from sigmahat.core.layouts import gains_from_channels_last, with_channels_last
from sigmahat.core.modes import evaluating
from sigmahat.core.network import duplicate

_WORTH_TRACING = 10**8  # rows × weights, below which a pass is quicker than tracing the graph
_PACE_OF_GPU = 1000  # times a core's, roughly
_ROWS_PER_TRACE = 256  # looking at every weight costs about as much as a hundred rows do
_WORTH_POOLING_EARLY = 8  # rows


def streamlined(module: nn.Module, inputs: Inputs) -> nn.Module:
    """The quickest equivalent of the module for one pass over `inputs` in evaluation mode."""
    if (rows := row_count(inputs)) < _WORTH_POOLING_EARLY:
        return module
    probe, weights = probe_of(inputs), sum(weight.numel() for weight in module.parameters())
    pace = 1 if next(module.parameters()).is_cpu else _PACE_OF_GPU
    is_long = rows * weights >= _WORTH_TRACING * pace
    with evaluating(module):
        if is_long and rows >= _ROWS_PER_TRACE and (shrunk := shrink(module, probe)):
            return pooling_early(shrunk.module, probe)
        runner = pooling_early(module, probe)
        if is_long and gains_from_channels_last(module, probe):
            return with_channels_last(duplicate(runner))  # its owner may yet train the module
        return runner
