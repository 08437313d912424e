"""Several networks of one architecture as one function, with their weights stacked, so that each
layer is one batched product. The members' batches lie end to end."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.calls import is_scripted
from sigmahat.core.convolutions import stacked_conv2d
from sigmahat.core.early_pooling import EarlyPooling, pooling_early
from sigmahat.core.fused_convolution import can_fuse, fused_conv2d
from sigmahat.core.inputs import Inputs, map_inputs, probe_of, row_count, take_rows
from sigmahat.core.network import call, duplicate, gradient_of, tensors_of, trainable
from sigmahat.core.random_state import all_seeded, random_state
from sigmahat.core.torch_internals import children_of, own_buffers, own_weights
from sigmahat.ensemble.same_architecture import numbers_in

State = dict[str, Tensor]
"""Weights and buffers [members, *shape], by name."""
Forward = Callable[[State, Inputs], Tensor]
Stacker = Callable[[nn.Module], Forward]


def state_of(networks: Sequence[nn.Module]) -> State:
    state = {}
    for name, first in tensors_of(networks[0]).items():
        *path, last = name.split(".")
        owners: Sequence[Any] = networks
        for step in path:  # ten times faster than walking each network
            owners = [children_of(owner)[step] for owner in owners]
        held = own_weights if isinstance(first, nn.Parameter) else own_buffers
        with torch.no_grad():
            state[name] = torch.stack([held(owner)[last] for owner in owners])
        state[name].requires_grad_(first.requires_grad)
    return state


@torch.no_grad()
def write_back(state: State, networks: Sequence[nn.Module]) -> None:
    for index, network in enumerate(networks):
        for name, tensor in tensors_of(network).items():
            tensor.copy_(state[name][index])


def mapped(network: nn.Module) -> Forward:
    """By vmap, which suits most modules."""
    module = duplicate(network)
    each = torch.vmap(lambda own, inputs: call(module, inputs, own))

    def forward(state: State, inputs: Inputs) -> Tensor:
        members = len(next(iter(state.values())))
        batches = map_inputs(lambda rows: rows.unflatten(0, (members, -1)), inputs)
        return each(state, batches).flatten(0, 1)

    return forward


def layerwise(
    network: nn.Module, early_pooling: bool = False, conv2d: Callable[..., Tensor] = stacked_conv2d
) -> Forward:
    """By swapping the products of a module whose weights all belong to dense layers and plain
    convolutions. vmap's bookkeeping is half of a small network's step, and it turns convolutions
    into grouped ones."""
    module, plain = duplicate(network), duplicate(network)
    names = {id(weight): name for name, weight in module.named_parameters()}
    current: State = {}
    total, fallback = 0, None

    def product(layer: Any, weight_name: str, bias_name: str, inputs: Tensor) -> Tensor:
        weight, bias = current[weight_name], current.get(bias_name)
        if len(inputs) % total:
            raise ValueError("This is a part of the batch, whose rows could be any member's.")
        if isinstance(layer, nn.Conv2d):
            settings = layer.stride, layer.padding, layer.dilation, 1
            return conv2d(inputs, weight, bias, *settings)
        rows = inputs.reshape(len(weight), -1, weight.shape[2])
        result = rows.bmm(weight.mT) if bias is None else bias[:, None].baddbmm(rows, weight.mT)
        return result.view(*inputs.shape[:-1], -1)

    for layer in filter(_is_swappable, module.modules()):
        own = names[id(layer.weight)], names.get(id(layer.bias), "")
        vars(layer)["forward"] = partial(product, layer, *own)
    runner = EarlyPooling(module) if early_pooling else module

    def forward(state: State, inputs: Inputs) -> Tensor:
        nonlocal total, fallback
        if fallback is None:
            current.update(state)
            total = row_count(inputs)
            try:
                return call(runner, inputs)
            except (ValueError, AssertionError):  # it minds the size of its batch
                fallback = mapped(plain)
            finally:
                current.clear()
        return fallback(state, inputs)

    return forward


def _is_swappable(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        numeric = not isinstance(layer.padding, str)
        return numeric and layer.groups == 1 and layer.padding_mode == "zeros"
    return type(layer) is nn.Linear


def fastest_stacker(
    networks: Sequence[nn.Module], batch: Inputs, may_compile: bool = False
) -> Stacker | None:
    """The fastest way of stacking that proves right on `batch`, if any does."""
    first, layers, pair = networks[0], list(networks[0].modules()), [*networks, *networks][:2]
    # vmap honours padding_idx for the first member only, which a trial batch might not show.
    padded = any(getattr(layer, "padding_idx", None) is not None for layer in layers)
    expected = repr(first), numbers_in(first)
    differ = any((repr(each), numbers_in(each)) != expected for each in networks[1:])
    # vmap refuses control flow and random draws, which must be a member's own.
    if padded or differ or is_scripted(first) or not _is_right(mapped, pair, batch):
        return None
    owners = (layer for layer in layers if list(layer.parameters(recurse=False)))
    if not all(map(_is_swappable, owners)) or list(first.buffers()):
        return mapped
    pools = pooling_early(first, probe_of(batch)) is not first
    swapped = partial(layerwise, early_pooling=pools)
    if not _is_right(swapped, pair, batch):
        return mapped
    filters = [layer.weight for layer in layers if isinstance(layer, nn.Conv2d)]
    if may_compile and filters and all(map(can_fuse, filters)):
        if _is_right(fused := partial(swapped, conv2d=fused_conv2d), pair, batch):
            return fused
        warnings.warn(
            "Training goes on more slowly, without Triton's kernels, which failed their trial. "
            "Triton needs a C compiler and Python's headers.",
            stacklevel=2,
        )
    return swapped


def _is_right(stacker: Stacker, pair: Sequence[nn.Module], batch: Inputs) -> bool:
    """Whether the second of two gets the outputs and the gradient that it would get alone, whatever
    the first's batch holds."""
    rows, alone = torch.arange(row_count(batch)), duplicate(pair[1])
    device = next(alone.parameters()).device
    with all_seeded(0, device):
        before = numbers_in(alone), random_state(device)
        try:
            state, forward = state_of(pair), stacker(pair[0])
            first, second = (
                forward(state, take_rows(batch, torch.cat([other, rows])))[len(rows) :]
                for other in (rows, rows * 0)
            )
            weights = [tensor for tensor in state.values() if tensor.requires_grad]
            parts = torch.autograd.grad(second.sum(), weights, materialize_grads=True)
            results = second, torch.cat([part[1].flatten() for part in parts])
        except Exception:  # the user's forward met vmap's tensors, and can fail in any way
            return False
        outputs = call(alone, take_rows(batch, rows))
        expected = outputs, gradient_of(outputs.sum(), trainable(alone).values())
        # A count or a draw that `forward` makes in Python would be shared by the members.
        isolated = first.equal(second) and (numbers_in(alone), random_state(device)) == before
    pairs = zip(results, expected, strict=True)
    return isolated and all((got - right).norm() <= 1e-2 * right.norm() for got, right in pairs)
