"""How many rows are worth running through a network at once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sigmahat.core.inputs import Inputs, map_inputs, probe_of, row_count
from sigmahat.core.network import EVALUATION_BATCH, outputs_for
from sigmahat.core.torch_internals import tree_leaves

# In the widest layer: what stays in a CPU's cache, and what keeps a GPU busy while Python goes on.
_FLOATS_ON_CPU, _FLOATS_ON_GPU = 2**18, 2**25
_MOST_ROWS = 4096


class _Widest(TorchFunctionMode):
    size = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        sizes = (each.numel() for each in tree_leaves(result) if isinstance(each, Tensor))
        self.size = max([self.size, *sizes])
        return result


def rows_at_once(network: nn.Module, inputs: Inputs) -> int:
    probe = map_inputs(torch.clone, probe_of(inputs))
    with _Widest() as widest:
        outputs_for(network, probe)
    floats = _FLOATS_ON_CPU if next(network.parameters()).is_cpu else _FLOATS_ON_GPU
    return min(max(EVALUATION_BATCH, floats * row_count(probe) // widest.size), _MOST_ROWS)
