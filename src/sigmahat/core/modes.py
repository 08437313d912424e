"""torch's switches, set for the length of a block and then put back. Other threads wait."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.backends import cudnn, mha
from torch.nn.attention import SDPBackend, sdpa_kernel

from sigmahat.core.devices import has_gpu
from sigmahat.core.precision import true_float32
from sigmahat.core.turns import own_turn


@contextmanager
def _switched(settings: Iterable[tuple[Any, str, bool]]) -> Iterator[None]:
    with own_turn(), ExitStack() as restore:
        for owner, name, value in settings:
            if (before := getattr(owner, name)) != value:
                setattr(owner, name, value)
                restore.callback(setattr, owner, name, before)
        yield


def evaluating(module: nn.Module) -> AbstractContextManager[None]:
    return _switched((layer, "training", False) for layer in module.modules())


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """True float32, and on a GPU the same convolution kernels every time."""
    steady = [(cudnn, "deterministic", True), (cudnn, "benchmark", False)] if has_gpu() else []
    with true_float32(with_cudnn=bool(steady)), _switched(steady):
        yield


def differentiable_rnns(module: nn.Module) -> AbstractContextManager[None]:
    """cuDNN's RNNs have no backward pass in evaluation mode, and no second derivative."""
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    return _switched([(cudnn, "enabled", False)] if recurrent else [])


@contextmanager
def twice_differentiable(module: nn.Module) -> Iterator[None]:
    """The fused attention kernels have no second derivative either."""
    with differentiable_rnns(module), sdpa_kernel(SDPBackend.MATH):
        yield


@contextmanager
def attention_as_trained() -> Iterator[None]:
    """Where no gradient is needed, torch's transformers take a path that is another function: it
    zeroes the padded positions, and reads a mask of floats as one of booleans."""
    with own_turn():
        before = mha.get_fastpath_enabled()
        try:
            mha.set_fastpath_enabled(False)
            yield
        finally:
            mha.set_fastpath_enabled(before)


@contextmanager
def differentiating() -> Iterator[None]:
    """Allow autograd, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.enable_grad(), exact_arithmetic():
        yield
