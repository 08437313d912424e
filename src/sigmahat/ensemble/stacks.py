"""Several networks of one architecture as one function, with their weights stacked, so that each
layer is one batched product. The members' batches lie end to end."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sigmahat.core.examples import Inputs, map_inputs, row_count, take_rows
from sigmahat.core.network import call, duplicate, trainable

# On a CPU, stacking pays while a step is mostly overhead and the stack stays in the cache.
_WEIGHTS_ON_CPU = 200_000
_WEIGHTS_ON_GPU = 20_000_000


class Stack(NamedTuple):
    state: dict[str, Tensor]
    """Weights and buffers [members, *shape], by name."""
    forward: Callable[[Inputs], Tensor]


Stacker = Callable[[Sequence[nn.Module]], Stack]


def mapped(networks: Sequence[nn.Module]) -> Stack:
    """By vmap, which suits most modules."""
    weights, buffers = torch.func.stack_module_state(list(networks))
    state, each = weights | buffers, torch.vmap(lambda own, inputs: call(networks[0], inputs, own))

    def forward(inputs: Inputs) -> Tensor:
        batches = map_inputs(lambda rows: rows.unflatten(0, (len(networks), -1)), inputs)
        return each(state, batches).flatten(0, 1)

    return Stack(state, forward)


def dense(networks: Sequence[nn.Module]) -> Stack:
    """By swapping the products of a module whose weights all belong to dense layers. For small
    networks vmap's bookkeeping is half of a step."""
    state, module = torch.func.stack_module_state(list(networks))[0], duplicate(networks[0])
    names = {id(weight): name for name, weight in module.named_parameters()}
    for layer in module.modules():
        if type(layer) is nn.Linear:
            bias = None if layer.bias is None else state[names[id(layer.bias)]]
            vars(layer)["forward"] = partial(_product, state[names[id(layer.weight)]], bias)
    return Stack(state, partial(call, module))


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(len(weight), -1, weight.shape[2])
    result = rows.bmm(weight.mT) if bias is None else bias[:, None].baddbmm(rows, weight.mT)
    return result.view(*inputs.shape[:-1], -1)


def stack_size(network: nn.Module) -> int:
    """How many such networks are worth stacking."""
    on_cpu = next(network.parameters()).is_cpu
    # Stacked convolutions become grouped ones, which a CPU runs slower than a loop.
    if on_cpu and any(weight.ndim > 2 for weight in network.parameters()):
        return 1
    room = _WEIGHTS_ON_CPU if on_cpu else _WEIGHTS_ON_GPU
    return max(1, room // sum(weight.numel() for weight in network.parameters()))


def fastest_stacker(networks: Sequence[nn.Module], batch: Inputs) -> Stacker | None:
    """The fastest way of stacking that proves right on `batch`, if any does."""
    layers = list(networks[0].modules())
    # vmap honours padding_idx for the first member only, which a trial batch might not show.
    padded = any(getattr(layer, "padding_idx", None) is not None for layer in layers)
    # vmap refuses control flow and random draws, which must be a member's own.
    if padded or len(set(map(repr, networks))) > 1 or not _is_right(mapped, networks[:2], batch):
        return None
    owners = (layer for layer in layers if list(layer.parameters(recurse=False)))
    plain = all(type(layer) is nn.Linear for layer in owners) and not list(networks[0].buffers())
    return dense if plain and _is_right(dense, networks[:2], batch) else mapped


def _is_right(stacker: Stacker, pair: Sequence[nn.Module], batch: Inputs) -> bool:
    """Whether the second of two gets the gradient that it would get alone, whatever the first's
    batch holds."""
    rows, alone = torch.arange(row_count(batch)), duplicate(pair[1])
    try:
        state, forward = stacker(pair)
        first, second = (
            forward(take_rows(batch, torch.cat([other, rows])))[len(rows) :]
            for other in (rows, rows * 0)
        )
        weights = [tensor for tensor in state.values() if tensor.requires_grad]
        parts = torch.autograd.grad(second.sum(), weights, materialize_grads=True)
    except (RuntimeError, TypeError, ValueError):
        return False
    stacked = torch.cat([part[1].flatten() for part in parts])
    outputs, weights = call(alone, take_rows(batch, rows)), list(trainable(alone).values())
    parts = torch.autograd.grad(outputs.sum(), weights, materialize_grads=True)
    expected = torch.cat([part.flatten() for part in parts])
    return first.equal(second) and bool((stacked - expected).norm() <= 1e-2 * expected.norm())
