"""Convolutions that are put off until it is known how much of them is used, and how."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sigmahat.core.convolutions import Pair, bias_by_image, stacked_conv2d

_CACHED_BYTES = 4 * 2**20  # a thread pools this much of a convolution before computing more
_RELUS = {functional.relu: False, torch.relu: False, Tensor.relu: False}
_RELUS |= {torch.relu_: True, Tensor.relu_: True}


@dataclass(frozen=True)
class _Block:
    """A convolution, and what has been asked of it so far."""

    convolve: Callable[..., Tensor]
    differentiated: bool
    runs: list[bool]
    """For each time that it was computed, whether with pooling."""
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: Pair | int = 1
    padding: Pair | int = 0
    dilation: Pair | int = 1
    groups: int = 1
    pooled: bool = False
    rectified: bool = False

    def _axes(self) -> list[tuple[int, int, int]]:
        """For rows and for columns: the span of a patch, the stride and the padding."""
        settings = (_both(each) for each in (self.dilation, self.stride, self.padding))
        sizes = zip(self.weight.shape[-2:], *settings, strict=True)
        return [(gap * (size - 1) + 1, stride, pad) for size, gap, stride, pad in sizes]

    @property
    def shape(self) -> tuple[int, ...]:
        count, _, *sides = _shape(self.input)
        sides = [
            ((side + 2 * pad - span) // stride + 1) // (1 + self.pooled)
            for side, (span, stride, pad) in zip(sides, self._axes(), strict=True)
        ]
        return count, self.weight.shape[-4], *sides

    def corner(self, sides: Pair) -> Tensor:
        """The top left of the result, with at least these sides."""
        needed = [
            whole if pad else ((1 + self.pooled) * side - 1) * stride + span
            for side, whole, (span, stride, pad) in zip(
                sides, _shape(self.input)[2:], self._axes(), strict=True
            )
        ]
        self.runs.append(self.pooled)
        with torch.set_grad_enabled(self.differentiated):
            result = self._convolved(_corner(self.input, needed), self.pooled)
            if self.pooled and self.bias is not None:
                result = result.add_(bias_by_image(self.bias, len(result)))
            return result.relu_() if self.rectified else result

    def _convolved(self, images: Tensor, pooled: bool) -> Tensor:
        weight, pieces = self.weight, 1
        settings = self.stride, self.padding, self.dilation, self.groups
        if weight.ndim == 4:
            weight = weight.to(memory_format=torch.channels_last)
            images = images.contiguous(memory_format=torch.channels_last)
        if not pooled:
            return self.convolve(images, weight, self.bias, *settings)
        if weight.ndim == 4 and images.is_cpu:
            unpooled = 4 * torch.Size(self.shape).numel() * images.itemsize
            pieces += unpooled // (_CACHED_BYTES * torch.get_num_threads())
        if pieces == 1:
            return _pool(self.convolve(images, weight, None, *settings))
        parts = images.chunk(pieces)
        return torch.cat([_pool(self.convolve(part, weight, None, *settings)) for part in parts])


def _both(setting: Pair | int) -> Pair:
    return (_pair(setting) * 2)[:2]  # one value stands for both axes


def _pool(images: Tensor) -> Tensor:
    if images.requires_grad or not images.is_cpu:
        return functional.max_pool2d(images, 2)
    # Several times faster, as it need not note where each maximum was.
    rows, columns = (side // 2 * 2 for side in images.shape[2:])
    halved = torch.maximum(images[:, :, 0:rows:2], images[:, :, 1:rows:2])
    return torch.maximum(halved[..., 0:columns:2], halved[..., 1:columns:2])


def _shape(images: Tensor) -> Pair:
    return images.whole if isinstance(images, _Deferred) else images.shape


def _corner(images: Tensor, sides: Pair) -> Tensor:
    if tuple(sides) == tuple(_shape(images)[2:]):
        return images.computed() if isinstance(images, _Deferred) else images
    if isinstance(images, _Deferred):
        return images.block.corner(sides) if images.value is None else images.value
    return images[:, :, : sides[0], : sides[1]]


def _halves(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> bool:
    settings = [_both(each) for each in (kernel_size, stride or kernel_size, padding, dilation)]
    return settings == [(2, 2), (2, 2), (0, 0), (1, 1)] and not (ceil_mode or return_indices)


class Unfollowable(Exception):
    """A stand-in went where its gradient would be lost, such as a custom autograd function."""


class _Deferred(Tensor):
    """Stands for a block's result, and is computed by the first operation that needs its values."""

    block: _Block
    whole: Pair
    value: Tensor | None

    @staticmethod
    def __new__(cls: Any, block: _Block) -> "_Deferred":
        shape, like = block.shape, block.weight
        self: Any = Tensor._make_wrapper_subclass(
            cls, shape, dtype=like.dtype, device=like.device, requires_grad=block.differentiated
        )
        self.block, self.whole, self.value = block, shape, None
        return self

    def computed(self) -> Tensor:
        if self.value is None:
            self.value = self.block.corner(self.whole[2:])
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and first.value is None:
            block = first.block
            if func in _RELUS and block.differentiated == torch.is_grad_enabled():
                if not (_RELUS[func] or kwargs.get("inplace")):
                    return cls(replace(block, rectified=True))
                first.block = replace(block, rectified=True)
                return first
            if func is functional.max_pool2d and not block.pooled and _halves(*args, **kwargs):
                differentiated = block.differentiated and torch.is_grad_enabled()
                return cls(replace(block, pooled=True, differentiated=differentiated))
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise Unfollowable


class Deferring(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.runs: list[list[bool]] = []
        self._differentiating = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._differentiating and not torch.is_grad_enabled():
            used = (each for each in tree_leaves((args, kwargs)) if isinstance(each, _Deferred))
            if any(each.block.differentiated for each in used):
                raise Unfollowable
        if func in (torch.conv2d, stacked_conv2d) and args:
            block = _Block(func, torch.is_grad_enabled(), [], *args, **kwargs)
            if len(_shape(block.input)) == 4 and not isinstance(block.padding, str):
                self.runs.append(block.runs)
                return _Deferred(block)
        if func is Tensor.view and len(args) > 1 and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape  # which also takes the channels-last layout
        return func(*args, **kwargs)
