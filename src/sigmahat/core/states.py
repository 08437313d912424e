"""A module's state dict as plain arrays, including what `get_extra_state` puts there."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sigmahat.core.storage import Array

_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict}


def as_array(value: Any) -> Array:
    """A tensor's values, or anything else as JSON text."""
    if isinstance(value, Tensor):
        return value.detach().cpu().contiguous().numpy()
    return np.array(json.dumps(_tagged(value, _refuse)))


def from_array(array: Array) -> Any:
    if array.dtype.kind == "U":
        return _untagged(json.loads(array.item()))
    return torch.from_numpy(array)


def described(value: Any) -> str:
    """Extra state as text that is the same in every process. Objects count by their type."""
    return json.dumps(_tagged(value, lambda other: type(other).__name__))


def extra_states(module: nn.Module) -> list[str]:
    state = module.state_dict(keep_vars=True)
    return [described(value) for name, value in state.items() if name.endswith("_extra_state")]


def settled_state(module: nn.Module) -> dict[str, Any]:
    """The state dict as it will be once every row of every embedding has been looked up. One with
    `max_norm` shortens rows as it meets them, so merely using the model changes its weights."""
    state, shortened = module.state_dict(keep_vars=True), {}
    layer: Any
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            shortened[id(layer.weight)] = _shortened(layer.weight, layer.max_norm, layer.norm_type)
    return {name: shortened.get(id(value), value) for name, value in state.items()}


def _shortened(table: Tensor, max_norm: float, norm_type: float) -> Tensor:
    table, rows = table.detach().to("cpu", copy=True), torch.arange(len(table))
    for _ in range(16):  # rounding can leave a row just too long, to be shortened again
        before = table.clone()
        if torch.embedding_renorm_(table, rows, max_norm, norm_type).equal(before):
            break
    return table


def _tagged(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor):
        kind = str(value.dtype).removeprefix("torch.")
        return {"tensor": value.flatten().tolist(), "type": kind, "shape": list(value.shape)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        return {"array": value.flatten().tolist(), "type": value.dtype.str, "shape": value.shape}
    if isinstance(value, Mapping):
        return {"dict": [_tagged(item, otherwise) for item in value.items()]}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_tagged(item, otherwise) for item in value]}
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | str | None) else otherwise(value)


def _untagged(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        flat = torch.tensor(value["tensor"], dtype=getattr(torch, value["type"]))
        return flat.view(value["shape"])
    if "array" in value:
        return np.array(value["array"], value["type"]).reshape(value["shape"])
    ((kind, items),) = value.items()
    return _CONTAINERS[kind](map(_untagged, items))


def _refuse(value: Any) -> Any:
    raise TypeError(
        f"The model's get_extra_state gives a {type(value).__name__}, which can't be saved without "
        "pickle. Return only numbers, text, tensors and arrays, or lists and dicts of them."
    )
