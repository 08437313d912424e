"""How many networks are worth stacking on a device."""

import torch
from torch import Tensor, nn

from sigmahat.core.inputs import Inputs, row_count, take_rows
from sigmahat.ensemble.stacks import Stacker, state_of

# On a CPU, stacking pays while a step is mostly overhead and the stack stays in the cache.
_WEIGHTS_ON_CPU = 200_000
# The rest is for the data, the other stacks' weights, and a trial step beside a recorded one.
_SHARE_OF_GPU = 0.25


def most_members(network: nn.Module) -> int:
    """What the weights alone allow."""
    weights = list(network.parameters())
    if (memory := gpu_memory(weights[0].device)) is not None:
        return max(1, int(_SHARE_OF_GPU * memory) // _optimiser_bytes(network))
    if any(weight.ndim > 2 for weight in weights):  # a CPU is busy enough with one's convolutions
        return 1
    return max(1, _WEIGHTS_ON_CPU // sum(weight.numel() for weight in weights))


def stack_size(network: nn.Module, stacker: Stacker, batch: Inputs) -> int:
    """For training on batches like `batch`."""
    if (memory := gpu_memory(next(network.parameters()).device)) is None:
        return most_members(network)
    # Gradients and scratch take up to twice as much again as what the forward pass keeps.
    each = _optimiser_bytes(network) + 3 * _kept_bytes(network, stacker, batch)
    return max(1, int(_SHARE_OF_GPU * memory) // each)


def gpu_memory(device: torch.device) -> int | None:
    """All of it, not what is free: a resumed fit must form the stacks that it had."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def _optimiser_bytes(network: nn.Module) -> int:
    return 4 * sum(weight.nbytes for weight in network.parameters())


def _kept_bytes(network: nn.Module, stacker: Stacker, batch: Inputs) -> int:
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    state, pair = (
        state_of([network] * 2),
        take_rows(batch, torch.arange(row_count(batch)).repeat(2)),
    )
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        stacker(network)(state, pair)
    return sum(kept.values()) // 2
