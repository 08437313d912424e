"""A torch module seen as a function from a batch of inputs to raw outputs [n, width]."""

import copy
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.allocator import reuse_freed_memory
from sigmahat.core.examples import Inputs, map_inputs, row_count, spans, take_rows
from sigmahat.core.modes import evaluating

EVALUATION_BATCH = 256


def call(module: nn.Module, inputs: Inputs, state: dict[str, Tensor] | None = None) -> Tensor:
    """Run the module, with `state` in place of its own tensors if given."""
    args, kwargs = _arguments(module, inputs)
    if state is None:
        outputs = module(*args, **kwargs)
    else:
        outputs = torch.func.functional_call(module, state, args, kwargs)
    count = row_count(inputs)
    if not isinstance(outputs, Tensor):
        raise TypeError(
            f"The model returns a {type(outputs).__name__}. Wrap it so that it returns one tensor."
        )
    # A model that ends in squeeze() drops the batch axis of a single example.
    if count > 1 and outputs.shape[:1] != (count,):
        raise ValueError(
            f"For {count} examples the model returns shape {tuple(outputs.shape)}. "
            "It must return one row per example."
        )
    return outputs.reshape(count, -1)


def _arguments(module: nn.Module, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Unpack a tuple or dict, unless `forward` takes it whole."""
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    args, kwargs = (inputs, {}) if isinstance(inputs, tuple) else ((), inputs)
    try:
        _signature(type(module).forward).bind(module, *args, **kwargs)
    except TypeError:
        return (inputs,), {}
    return args, kwargs


@cache
def _signature(forward: Any) -> inspect.Signature:
    return inspect.signature(forward)


def placed(inputs: Inputs, module: nn.Module) -> Inputs:
    """Inputs on the module's device, and floats in its precision."""
    weight = next(module.parameters())

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)

    return map_inputs(place, inputs)


@torch.no_grad()
def outputs_for(module: nn.Module, inputs: Inputs, batch_size: int = EVALUATION_BATCH) -> Tensor:
    """Raw outputs for any number of inputs, in evaluation mode, on the CPU."""
    with evaluating(module):
        batches = (take_rows(inputs, rows) for rows in spans(row_count(inputs), batch_size))
        return torch.cat([call(module, placed(batch, module)) for batch in batches]).cpu()


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def gradient_of(total: Tensor, weights: Iterable[Tensor]) -> Tensor:
    """As one vector, with zeros for weights that play no part."""
    parts = torch.autograd.grad(total, list(weights), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def held_by(module: nn.Module) -> Iterator[Any]:
    """The plain attributes of all its layers."""
    return (value for layer in module.modules() for value in vars(layer).values())


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def working_copy(model: nn.Module, device: torch.device | str | None = None) -> nn.Module:
    """A private copy in at least float32, so that the user's model is never touched."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not trainable(model):
        raise ValueError("The model has no trainable weights. Call requires_grad_() on some.")
    reuse_freed_memory()
    module = duplicate(model)
    module.zero_grad()
    double = any(weight.dtype == torch.float64 for weight in module.parameters())
    return module.to(device=device, dtype=torch.float64 if double else torch.float32)


def use_channels_last(module: nn.Module, probe: Inputs) -> None:
    """Convolutions and pooling are much faster in this layout, but `Tensor.view` rejects it."""
    if not any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
        return
    for layout in (torch.channels_last, torch.contiguous_format):
        for weight in module.parameters():
            if weight.ndim == 4:
                weight.data = torch.empty_like(weight, memory_format=layout).copy_(weight.data)
        try:
            outputs_for(module, probe)
        except RuntimeError:
            continue
        return


def loose_tensors(module: nn.Module) -> list[Tensor]:
    """Those that layers hold outside the state dict."""
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    held = (*held_by(module), *module.buffers())
    return [t for t in held if isinstance(t, Tensor) and id(t) not in saved]


def duplicate(module: nn.Module) -> nn.Module:
    """deepcopy alone refuses computed tensors, such as those that prune or a cache leave."""
    computed = {id(t): t.detach().clone() for t in loose_tensors(module) if not t.is_leaf}
    return copy.deepcopy(module, computed)


def fingerprint(module: nn.Module) -> str:
    """A digest of the names, shapes and values of all weights and buffers."""
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()
