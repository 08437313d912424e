"""Inputs in the form that a module takes, which only trying it can show."""

from collections.abc import Sequence
from itertools import chain, islice, product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sigmahat.core.calls import call
from sigmahat.core.inputs import Inputs, map_inputs, probe_of, take_rows, tensors_in
from sigmahat.core.modes import evaluating
from sigmahat.core.random_state import all_seeded

_MOST_TRIALS = 256

_known_types: WeakKeyDictionary[nn.Module, dict[Any, Sequence[torch.dtype]]] = WeakKeyDictionary()


def placed(inputs: Inputs, module: nn.Module) -> Inputs:
    """Inputs on the module's device, and floats in its precision. Integers and booleans stay as
    they are unless the module needs them as features, or as wider indices."""
    weight = next(module.parameters())

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)

    inputs = map_inputs(place, inputs)
    if all(map(torch.is_floating_point, tensors := tensors_in(inputs))):
        return inputs
    known = _known_types.setdefault(module, {})
    case = weight.dtype, *((tensor.dtype, tensor.ndim) for tensor in tensors)
    if case not in known:
        if not (types := _working_types(module, probe_of(inputs), weight.dtype)):
            return inputs  # the real call will say what is wrong
        known[case] = types
    return _cast(inputs, known[case])


def require_batch_axis(module: nn.Module, inputs: Inputs) -> None:
    """Refuse inputs that the module would take with one more axis."""
    # Two sizes, since one could happen to be the number of features.
    few, fewer = (take_rows(probe_of(inputs), slice(count)) for count in (3, 2))
    if not any(_error_for(module, placed(each, module)) for each in (few, fewer)):
        return
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_in(inputs))
    column = map_inputs(lambda tensor: tensor[:, None] if tensor.ndim == 1 else tensor, few)
    if not _error_for(module, placed(column, module)):
        raise ValueError(
            f"The inputs have shape {shapes}, and the model needs an axis for its one feature. "
            "Pass x[:, None]."
        )
    if not _error_for(module, placed(map_inputs(lambda tensor: tensor[None], inputs), module)):
        raise ValueError(
            f"The inputs have shape {shapes}, which is one example without a batch axis. "
            "Pass x[None]."
        )


def _working_types(module: nn.Module, probe: Inputs, real: torch.dtype) -> Sequence[torch.dtype]:
    tensors = tensors_in(probe)
    choices = [
        [each.dtype] if each.is_floating_point() else dict.fromkeys([each.dtype, real, torch.int64])
        for each in tensors
    ]
    for types in chain(islice(product(*choices), _MOST_TRIALS), [[real] * len(tensors)]):
        if not (error := _error_for(module, _cast(probe, types))):
            _refuse_raw_pixels(tensors, types)
            return types
        if "mask" in str(error):  # as floats it would be added to the attention scores
            break
    return ()


def _refuse_raw_pixels(tensors: Sequence[Tensor], types: Sequence[torch.dtype]) -> None:
    for tensor, kind in zip(tensors, types, strict=True):
        if tensor.dtype == torch.uint8 and tensor.ndim > 2 and kind.is_floating_point:
            raise TypeError(
                "The images are bytes, and the model takes floats of a scale that only you know. "
                "Convert them as for training, as in x / 255."
            )


def _cast(inputs: Inputs, types: Sequence[torch.dtype]) -> Inputs:
    remaining = iter(types)
    return map_inputs(lambda tensor: tensor.to(next(remaining)), inputs)


def _error_for(module: nn.Module, inputs: Inputs) -> Exception | None:
    with torch.no_grad(), evaluating(module), all_seeded(0, next(module.parameters()).device):
        try:
            call(module, map_inputs(torch.clone, inputs))
        except Exception as error:  # the user's forward can fail in any way
            return error
    return None
