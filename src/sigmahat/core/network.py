"""A torch module seen as a function from a batch of inputs to raw outputs [n, width]."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.allocator import reuse_freed_memory
from sigmahat.core.calls import call, is_scripted, shaped_call
from sigmahat.core.devices import moved, with_float64
from sigmahat.core.inputs import Inputs, bytes_in, row_count, spans, take_rows
from sigmahat.core.modes import evaluating, exact_arithmetic
from sigmahat.core.placement import placed
from sigmahat.core.states import as_array, described, settled_state
from sigmahat.core.torch_internals import tree_leaves

EVALUATION_BATCH = 256
_MOST_INPUT_BYTES = 2**24  # in such a batch, as large images have large activations

# A script ignores the switch in `attention_as_trained`, but heeds these.
_NO_FAST_ATTENTION = {"use_nested_tensor": False, "activation_relu_or_gelu": 0}


@torch.no_grad()
def outputs_for(module: nn.Module, inputs: Inputs, batch_size: int = EVALUATION_BATCH) -> Tensor:
    """Raw outputs for any number of inputs, in evaluation mode, on the CPU."""
    count = row_count(inputs)
    size = max(1, min(batch_size, _MOST_INPUT_BYTES * count // bytes_in(inputs)))
    with evaluating(module):
        batches = (take_rows(inputs, rows) for rows in spans(count, size))
        return torch.cat([call(module, placed(batch, module)) for batch in batches]).cpu()


@torch.no_grad()
def shaped_outputs(module: nn.Module, inputs: Inputs) -> Tensor:
    """As the model returns them, for the first row twice: it may squeeze a batch of one."""
    pair = take_rows(inputs, torch.zeros(2, dtype=torch.int64))
    with evaluating(module), exact_arithmetic():
        return shaped_call(module, placed(pair, module))


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def gradient_of(total: Tensor, weights: Iterable[Tensor]) -> Tensor:
    """As one vector, with zeros for weights that play no part."""
    parts = torch.autograd.grad(total, list(weights), materialize_grads=True)
    return torch.cat([part.to_dense().flatten() for part in parts])


def held_by(module: nn.Module) -> Iterator[Any]:
    """The plain attributes of all its layers."""
    return (value for layer in module.modules() for value in vars(layer).values())


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def lazy_names(module: nn.Module) -> list[str]:
    """Of the weights and buffers that are still to be given their shapes."""
    return [name for name, tensor in tensors_of(module).items() if nn.parameter.is_lazy(tensor)]


def working_copy(model: nn.Module, device: torch.device | str | None = None) -> nn.Module:
    """A private copy in at least float32, so that the user's model is never touched."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not trainable(model):
        raise ValueError("The model has no trainable weights. Call requires_grad_() on some.")
    if lazy := lazy_names(model):
        raise ValueError(
            f"The model's {lazy[0]} belongs to a lazy layer, and has no values yet. Load the "
            "trained weights first, or have make_model run a batch through the model."
        )
    reuse_freed_memory()
    module = duplicate(model)
    module.zero_grad()
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False  # the same function, and open to the fast paths
        if isinstance(layer, torch.jit.ScriptModule):
            for name in filter(partial(hasattr, layer), _NO_FAST_ATTENTION):
                setattr(layer, name, _NO_FAST_ATTENTION[name])
    double = any(weight.dtype == torch.float64 for weight in module.parameters())
    module = moved(module, with_float64(device or next(module.parameters()).device))
    return module.to(torch.float64 if double else torch.float32)


def loose_tensors(module: nn.Module) -> list[Tensor]:
    """Those that layers hold outside the state dict."""
    saved = {id(tensor) for tensor in tree_leaves(module.state_dict(keep_vars=True))}
    held = (*held_by(module), *module.buffers())
    return [t for t in held if isinstance(t, Tensor) and id(t) not in saved]


def duplicate(module: nn.Module, share_weights: bool = False) -> nn.Module:
    """deepcopy alone refuses computed tensors, such as prune leaves, and lazy buffers."""
    ready = {id(t): t.detach().clone() for t in loose_tensors(module) if not t.is_leaf}
    for lazy in filter(nn.parameter.is_lazy, module.buffers()):
        ready[id(lazy)] = nn.UninitializedBuffer().to(lazy.device, lazy.dtype)
    if share_weights:
        ready |= {id(weight): weight for weight in module.parameters()}
    twin = copy.deepcopy(module, ready)
    if is_scripted(module):  # whose copied weights are results of the originals
        for weight, original in zip(twin.parameters(), module.parameters(), strict=True):
            if weight is not original:
                weight.detach_().requires_grad_(original.requires_grad)
    return twin


def fingerprint(module: nn.Module, settled: bool = True) -> str:
    """A digest of the names, shapes and values of all weights and buffers, and of extra state.
    If `settled`, it is one that using the model does not change."""
    digest = hashlib.sha256()
    for name, value in (settled_state(module) if settled else module.state_dict()).items():
        if isinstance(value, Tensor):
            digest.update(f"{name}{tuple(value.shape)}".encode())
            digest.update(as_array(value).tobytes())
        else:
            digest.update(f"{name}{described(value)}".encode())
    return digest.hexdigest()
