"""Where each tensor lives, and how it moves."""

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

from stand_in import rules
from stand_in.rules import CPU

_MOVES = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as}
_CONVERSIONS = {torch.as_tensor, torch.asarray}
_ANSWERS = {
    "device": lambda device: device,
    "is_cpu": lambda device: False,
    "is_cuda": lambda device: device.type == "cuda",
    "is_mps": lambda device: device.type == "mps",
}


def _holder(tensor):
    """The storage, so that views and `.data` are on the device of their base."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def home(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(_holder(tensor), "home", CPU)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = tuple(value.values())
    return (
        [t for part in value for t in tensors_in(part)] if isinstance(value, tuple | list) else []
    )


class Devices(TorchFunctionMode):
    def __init__(self, runtime):
        super().__init__()
        self._runtime = runtime

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if any("__torch_dispatch__" in vars(kind) for kind in types if kind is not Tensor):
            return NotImplemented  # a wrapper has no values, and calls again with those that do
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return self._attribute(func, *args)
        if func in _MOVES:
            return self._move(func, *args, **kwargs)
        if func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        given = tensors_in((args, kwargs))
        if (asked := kwargs.get("device")) is not None:
            device = self._runtime.numbered(asked)
            if func in _CONVERSIONS and isinstance(args[0], Tensor):
                return self._move(Tensor.to, args[0], device, kwargs.get("dtype"))
            kwargs["device"] = device if device.type == "meta" else CPU
        elif name.startswith("new_") or name.endswith("_like"):
            device = home(given[0])
        else:
            device = rules.common_device(self._runtime, name, args, given, home)
        rules.require_supported(self._runtime, name, device, args, kwargs)
        rules.limit_backward(name, device, args, result := func(*args, **kwargs))
        return self._placed(result, device, name)

    def _attribute(self, func, tensor, *value):
        device, name = home(tensor), getattr(func.__self__, "__name__", "")
        if name == "grad" and value and value[0] is not None and home(value[0]) != device:
            self._runtime.refuse(f"a gradient on {home(value[0])} for a tensor on {device}")
        if device != CPU and name in _ANSWERS:
            return _ANSWERS[name](device)
        return self._placed(func(tensor, *value), device, name)

    def _move(self, func, tensor, *args, copy=False, **kwargs):
        source, dtype = home(tensor), None
        if func is Tensor.cpu:
            target = CPU
        elif func is Tensor.cuda:
            target = next(iter(args), kwargs.get("device")) or "cuda"
        elif args and isinstance(args[0], Tensor):
            target, dtype = home(args[0]), args[0].dtype
        else:
            target, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
        target = source if target is None else self._runtime.numbered(target)
        if target.type == "meta":
            return tensor.to(target)
        if source != target and CPU in (source, target):
            self._runtime.wait()
        layout = kwargs.get("memory_format") or torch.preserve_format
        moved = tensor.to(
            dtype or tensor.dtype, copy=copy or source != target, memory_format=layout
        )
        return self._placed(moved, target, "to")

    def _placed(self, result, device, name):
        if device.type in ("cuda", "mps"):
            for tensor in tensors_in(result):
                if device.type == "mps" and tensor.dtype == torch.float64:
                    self._runtime.refuse(f"{name}: mps has no float64", TypeError)
                _holder(tensor).home = device
        return result
