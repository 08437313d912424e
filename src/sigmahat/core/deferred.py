"""Convolutions that are put off until it is known how much of them is used, and how."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sigmahat.core.convolutions import Pair, bias_by_image, stacked_conv2d
from sigmahat.core.fused_convolution import fused_conv2d
from sigmahat.core.torch_internals import (
    ignoring_subclasses,
    is_view,
    tree_leaves,
    without_values,
    writes_to,
)

_CACHED_BYTES = 4 * 2**20  # a thread pools this much of a convolution before computing more
_RELUS = {functional.relu: False, torch.relu: False, Tensor.relu: False}
_RELUS |= {torch.relu_: True, Tensor.relu_: True}


class _Convolution:
    def __init__(
        self,
        function: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Pair | int = 1,
        padding: Pair | int = 0,
        dilation: Pair | int = 1,
        groups: int = 1,
    ) -> None:
        self._function, self.input, self.weight, self._bias = function, input, weight, bias
        self._settings = _both(stride), _both(padding), _both(dilation), groups
        self.is_plain = len(_shape(input)) == 4 and not isinstance(padding, str)
        self.runs: list[bool] = []
        """For each time that it was computed, whether with pooling."""

    def shape(self, pooled: bool) -> Pair:
        return _geometry(_shape(self.input), self.weight.shape, *self._settings[:3], pooled)[0]

    def corner(self, sides: Pair, pooled: bool, rectified: bool) -> Tensor:
        """The top left of the result, with at least these sides."""
        self.runs.append(pooled)
        shape, needed = _geometry(
            _shape(self.input), self.weight.shape, *self._settings[:3], pooled, sides
        )
        images = _corner(self.input, needed)
        if self._function is fused_conv2d:
            return fused_conv2d(images, self.weight, self._bias, *self._settings, pooled, rectified)
        result = self._with_bias(images, shape, pooled)
        if not rectified:
            return result
        return result.relu() if is_view(result) else result.relu_()

    def _with_bias(self, images: Tensor, shape: Pair, pooled: bool) -> Tensor:
        weight, pieces = self.weight, 1
        if weight.ndim == 4:
            weight = weight.to(memory_format=torch.channels_last)
            images = images.contiguous(memory_format=torch.channels_last)
            if pooled and images.is_cpu:
                unpooled = 4 * math.prod(shape) * images.itemsize
                pieces += unpooled // (_CACHED_BYTES * torch.get_num_threads())
        parts = []
        for part in images.chunk(pieces) if pieces > 1 else [images]:
            convolved = self._function(part, weight, None, *self._settings)
            parts.append(_pool(convolved) if pooled else convolved)
        result = torch.cat(parts) if pieces > 1 else parts[0]
        if self._bias is None:
            return result
        bias = bias_by_image(self._bias, shape[0])
        # Changing a view in place would make the backward pass copy all of it.
        return result + bias if is_view(result) else result.add_(bias)


@lru_cache(1024)
def _geometry(
    images: Pair,
    weight: Pair,
    strides: Pair,
    padding: Pair,
    dilation: Pair,
    pooled: bool,
    sides: Pair = (1, 1),
) -> tuple[Pair, Pair]:
    """The result's shape, and the sides of the images' corner that its `sides` depend on."""
    shape, needed = [images[0], weight[-4]], []
    axes = zip(images[2:], weight[-2:], strides, padding, dilation, sides, strict=True)
    for whole, size, stride, pad, gap, side in axes:
        span = gap * (size - 1) + 1
        shape.append(((whole + 2 * pad - span) // stride + 1) // (1 + pooled))
        needed.append(whole if pad else ((1 + pooled) * side - 1) * stride + span)
    return tuple(shape), tuple(needed)


class _Block(NamedTuple):
    """A convolution, and what has been asked of it so far."""

    convolution: _Convolution
    differentiated: bool
    pooled: bool = False
    rectified: bool = False

    def corner(self, sides: Pair) -> Tensor:
        with torch.set_grad_enabled(self.differentiated):
            return self.convolution.corner(sides, self.pooled, self.rectified)


def _both(setting: Pair | int) -> Pair:
    return (setting[0], setting[-1]) if isinstance(setting, Sequence) else (setting, setting)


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


def _real(value: Any) -> Any:
    """With each stand-in computed. torch's tree functions are too slow for every step."""
    if type(value) in (tuple, list):
        return type(value)(map(_real, value))
    if type(value) is dict:
        return {name: _real(each) for name, each in value.items()}
    return value.computed() if isinstance(value, _Deferred) else value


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
    """A stand-in went where its gradient would be lost, such as a custom autograd function, or a
    copy that stood in for a view missed a write."""


class _Deferred(Tensor):
    """Stands for a block's result, and is computed by the first operation that needs its values."""

    block: _Block
    whole: Pair
    value: Tensor | None

    @staticmethod
    def __new__(cls: Any, block: _Block) -> "_Deferred":
        shape, like = block.convolution.shape(block.pooled), block.convolution.weight
        self: Any = without_values(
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
                    return cls(block._replace(rectified=True))
                first.block = block._replace(rectified=True)
                return first
            if func is functional.max_pool2d and not block.pooled and _halves(*args, **kwargs):
                differentiated = block.differentiated and torch.is_grad_enabled()
                return cls(block._replace(pooled=True, differentiated=differentiated))
        args, kwargs = _real(args), _real(kwargs)
        with ignoring_subclasses():  # one hidden in another container raises
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise Unfollowable


class Deferring(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.runs: list[list[bool]] = []
        self._differentiating = torch.is_grad_enabled()
        self._unlinked: list[tuple[Tensor, int]] = []

    def require_views_unwritten(self) -> None:
        if any(writes_to(tensor) != version for tensor, version in self._unlinked):
            raise Unfollowable

    def _view(self, source: Tensor, *shape: Any) -> Tensor:
        """`reshape` also takes the channels-last layout, but by copying it."""
        result = source.reshape(*shape)
        if not is_view(result) and not source.is_inference():
            self._unlinked += [(tensor, writes_to(tensor)) for tensor in (source, result)]
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._differentiating and not torch.is_grad_enabled():
            used = (each for each in tree_leaves((args, kwargs)) if isinstance(each, _Deferred))
            if any(each.block.differentiated for each in used):
                raise Unfollowable
        if func in (torch.conv2d, stacked_conv2d, fused_conv2d) and args:
            convolution = _Convolution(func, *args, **kwargs)
            if convolution.is_plain:
                self.runs.append(convolution.runs)
                return _Deferred(_Block(convolution, torch.is_grad_enabled()))
        if func is Tensor.view and len(args) > 1 and not isinstance(args[1], torch.dtype):
            return self._view(*_real(args))
        return func(*args, **kwargs)
