"""A network's weights in a file, read without running any code that the file names."""

import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from sigmahat.core.states import as_array, described, from_array

_REMEDY = "Save them with torch.save(model.state_dict(), path)."
_EXTRA_STATE = "sigmahat.extra_state"


def save_weights(model: nn.Module, path: Path) -> None:
    """As safetensors, with any state that is not a tensor in the file's metadata."""
    state = model.state_dict()
    # Copies, as safetensors refuses tensors that share memory.
    tensors = {k: v.cpu().contiguous().clone() for k, v in state.items() if torch.is_tensor(v)}
    extra = {k: as_array(v).item() for k, v in state.items() if k not in tensors}
    # safetensors' own save_file would ignore the umask.
    path.write_bytes(save(tensors, {_EXTRA_STATE: json.dumps(extra)} if extra else None))


def load_weights(model: nn.Module, path: str | Path) -> nn.Module:
    """Fill `model` from a state dict, a checkpoint that holds one, or a safetensors file.

    Prefixes that wrappers add, such as a LightningModule's `model.`, are taken off.
    """
    path, own = Path(path), model.state_dict(keep_vars=True)
    saved = _read_safetensors(path) if path.suffix == ".safetensors" else _read_checkpoint(path)
    aliases: dict[int, list[str]] = {}
    for name, tensor in own.items():
        aliases.setdefault(id(tensor), []).append(name)
    prefix = _prefix(list(aliases.values()), saved, path)
    state = {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}
    for names in aliases.values():  # safetensors keeps tied weights under one of their names
        state = dict.fromkeys(names, next(state[name] for name in names if name in state)) | state
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{path} holds the weights of another architecture. {error}") from error
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise ValueError(f"{path} has weights that are NaN or infinite. Use an earlier checkpoint.")
    return model.eval()


def _prefix(weights: list[list[str]], saved: Mapping[str, Tensor], path: Path) -> str:
    """The one under which the file has all of `weights`, each by any of its names."""
    endings = (k.removesuffix(name) for k in saved for name in weights[0] if k.endswith(name))
    fitting = sorted(
        prefix
        for prefix in set(endings)
        if prefix[-1:] in ("", ".")
        and all(any(prefix + name in saved for name in names) for names in weights)
    )
    if not fitting:
        found = ", ".join(list(saved)[:6])
        wanted = ", ".join(names[0] for names in weights[:6])
        raise ValueError(
            f"{path} holds the weights of another architecture. It has {len(saved)} tensors, "
            f"starting {found}; the model has {len(weights)}, starting {wanted}."
        )
    if len(fitting) > 1 and fitting[0]:
        raise ValueError(
            f"{path} holds several such models ({', '.join(fitting)}). Choose one. {_REMEDY}"
        )
    return fitting[0]


def _read_safetensors(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            extra = json.loads((file.metadata() or {}).get(_EXTRA_STATE, "{}"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file ({error}).") from error
    return tensors | {name: from_array(np.array(text)) for name, text in extra.items()}


class _Inert:
    """Stands in for a checkpoint's other objects, such as its hyperparameters."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        zipped = zipfile.is_zipfile(path)
        others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        with torch.serialization.safe_globals([(_Inert, name) for name in others]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError) as error:
        raise ValueError(
            f"{path} is damaged, or its weights cannot be read without running code. {_REMEDY}"
        ) from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(saved, Mapping) and isinstance(saved.get(key), Mapping):
            saved = saved[key]
    if not isinstance(saved, Mapping) or not any(map(torch.is_tensor, saved.values())):
        raise ValueError(f"{path} holds a pickled object, not weights by name. {_REMEDY}")
    return {
        str(name): value
        for name, value in saved.items()
        if torch.is_tensor(value)
        or (str(name).endswith("_extra_state") and _Inert.__name__ not in described(value))
    }
