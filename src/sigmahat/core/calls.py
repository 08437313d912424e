"""One call of a user's `forward`: how it takes a batch, and what it must give back."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.conversion import Padded
from sigmahat.core.inputs import Inputs, row_count
from sigmahat.core.modes import attention_as_trained


def call(module: nn.Module, inputs: Inputs, state: dict[str, Tensor] | None = None) -> Tensor:
    """The outputs [n, width], with `state` in place of the module's own tensors if given."""
    return shaped_call(module, inputs, state).reshape(row_count(inputs), -1)


def shaped_call(
    module: nn.Module, inputs: Inputs, state: dict[str, Tensor] | None = None
) -> Tensor:
    return _checked(predictions_in(whole_call(module, inputs, state)), row_count(inputs))


def whole_call(module: nn.Module, inputs: Inputs, state: dict[str, Tensor] | None = None) -> Any:
    """All that `forward` returns."""
    given = _repacked(inputs)
    has_parts = type(given) in (tuple, dict)
    args, kwargs = (given, {}) if type(given) is tuple else ((), given)
    if not (unpacked := has_parts and _accepts(module, args, kwargs)):
        args, kwargs = (given,), {}
    try:
        with attention_as_trained():
            if state is None:
                outputs = module(*args, **kwargs)
            else:
                outputs = torch.func.functional_call(module, state, args, kwargs)
    except (TypeError, AttributeError, RuntimeError) as error:
        # A script reports an argument of the wrong type as a RuntimeError.
        wrong_type = not isinstance(error, RuntimeError) or "Expected a value of type" in str(error)
        if has_parts and not unpacked and wrong_type:
            raise TypeError(_unwanted_parts(given)) from error
        raise
    return outputs


def is_scripted(module: nn.Module) -> bool:
    """Whether any of it is TorchScript, which takes no hooks and no other weights."""
    return any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())


def _repacked(inputs: Any) -> Any:
    if isinstance(inputs, Padded):
        return inputs.packed()
    if isinstance(inputs, dict):
        return {name: _repacked(part) for name, part in inputs.items()}
    return tuple(map(_repacked, inputs)) if isinstance(inputs, tuple) else inputs


def _accepts(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        forward: Any = module.forward
        names = [argument.name for argument in forward.schema.arguments[1:]]
        return len(args) <= len(names) and set(kwargs) <= set(names)
    try:
        _signature(type(module).forward).bind(module, *args, **kwargs)
    except TypeError:
        return False
    return True


@cache
def _signature(forward: Any) -> inspect.Signature:
    return inspect.signature(forward)


def _unwanted_parts(inputs: Any) -> str:
    if isinstance(inputs, dict):
        return (
            f"The model's forward takes the inputs {', '.join(map(repr, inputs))} neither by name "
            "nor as one dict. Keep only the keys that name its arguments."
        )
    return (
        f"The inputs have {len(inputs)} parts, which the model's forward takes neither one by one "
        "nor as a tuple. All of an example but its last part counts as inputs, so leave out "
        "weights and row numbers: pass (inputs, targets). If the parts are rows, stack them."
    )


def predictions_in(result: Any) -> Tensor:
    """The part named `logits`, as by Hugging Face, or `out`, as by torchvision's segmentation
    models; else the only tensor in a dict, or the first in a tuple. A loss does not count."""
    if isinstance(result, Tensor):
        return result
    named = result if isinstance(result, Mapping) else {"logits": getattr(result, "logits", None)}
    parts = [named[key] for key in ("logits", "out") if named.get(key) is not None]
    if not parts and isinstance(result, Mapping | tuple | list):
        values = result.values() if isinstance(result, Mapping) else result
        parts = [part for part in values if isinstance(part, Tensor) and part.ndim]
        if len(parts) > 1 and isinstance(result, Mapping):
            raise TypeError(
                f"The model returns {', '.join(map(repr, result))}. Put its predictions under "
                "'logits', or wrap it so that it returns them alone."
            )
    if not parts or not isinstance(parts[0], Tensor):
        raise TypeError(
            f"The model returns a {type(result).__name__}. Wrap it so that it returns one tensor."
        )
    return parts[0]


def _checked(outputs: Tensor, count: int) -> Tensor:
    # A model that ends in squeeze() drops the batch axis of a single example.
    if count > 1 and outputs.shape[:1] != (count,):
        raise ValueError(
            f"For {count} examples the model returns shape {tuple(outputs.shape)}. "
            "It must return one row per example."
        )
    return outputs
