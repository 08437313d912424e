"""Which device work runs on."""

import warnings

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")


def has_gpu() -> bool:
    """Without starting CUDA, after which a process can't fork."""
    return torch.cuda.device_count() > 0


def fault_of(gpu: torch.device) -> str | None:
    """Why nothing runs on it. torch counts GPUs that its driver or its kernels don't suit."""
    try:
        torch.ones(1, device=gpu).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return gist(error)
    return None


def gist(error: Exception) -> str:
    """CUDA's errors go on with lines of advice on debugging."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def default_device() -> torch.device:
    """A GPU if there is one that works."""
    if not torch.cuda.is_available():
        return CPU
    if fault := fault_of(gpu := torch.device("cuda")):
        warnings.warn(f"Using the CPU, because the GPU does not work: {fault}.", stacklevel=2)
        return CPU
    return gpu


def with_float64(device: torch.device | str) -> torch.device:
    """The device, or the CPU in place of Apple's, which lacks it. Every method sums in float64."""
    return CPU if (device := torch.device(device)).type == "mps" else device


def moved(module: nn.Module, device: torch.device | str) -> nn.Module:
    """In place, and with the plain tensors that lay beside its weights, which `to` leaves."""
    home = next(module.parameters()).device
    if next(module.to(device).parameters()).device != home:
        for held in map(vars, module.modules()):
            for name, value in held.items():
                if isinstance(value, Tensor) and value.device == home:
                    held[name] = value.to(device)
    return module
