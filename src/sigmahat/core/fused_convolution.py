"""A stack's convolution with its bias, max-pooling and ReLU, as one GPU kernel."""

from importlib.util import find_spec
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sigmahat.core.convolutions import Pair

_SPAN = 512  # cells that one program sums for the weights' gradient
_HALVED_AT_ONCE = 2048


class Shape(NamedTuple):
    """All that the kernels are compiled for."""

    inputs: int
    height: int
    width: int
    outputs: int
    rows: int
    columns: int
    """Of the result, after any pooling."""
    window: int
    """The side of the pooling window, or 1."""
    taps: int
    """The weights of one filter."""
    filter_width: int
    stride_y: int
    stride_x: int
    pad_y: int
    pad_x: int
    dilation_y: int
    dilation_x: int


def can_fuse(weight: Tensor) -> bool:
    """Tensor cores take bfloat16 from Ampere on."""
    if not (weight.is_cuda and weight.dtype == torch.float32 and find_spec("triton")):
        return False
    return torch.cuda.get_device_capability(weight.device) >= (8, 0)


@torch.overrides.wrap_torch_function(lambda images, *_, **__: (images,))
def fused_conv2d(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
    pooled: bool = False,
    rectified: bool = False,
) -> Tensor:
    """`stacked_conv2d` in float32, followed if asked by 2 × 2 max-pooling and by ReLU."""
    assert groups == 1
    _, inputs, height, width = images.shape
    axes = zip((height, width), weight.shape[3:], stride, padding, dilation, strict=True)
    window, taps = 1 + pooled, weight.shape[2:].numel()
    rows, columns = (
        ((whole + 2 * pad - gap * (size - 1) - 1) // step + 1) // window
        for whole, size, step, pad, gap in axes
    )
    sizes = inputs, height, width, weight.shape[1], rows, columns, window, taps, weight.shape[4]
    shape = Shape(*sizes, *stride, *padding, *dilation)
    largest = max(inputs * height * width, shape.outputs * rows * columns)
    assert len(images) // len(weight) * largest < 2**31  # a member's places are 32-bit numbers
    bias = weight.new_zeros(weight.shape[:2]) if bias is None else bias
    return _Fused.apply(images, weight, bias, shape, rectified)


class _Fused(torch.autograd.Function):
    """The kernels get their arrays with the channels last."""

    @staticmethod
    def forward(
        context: Any, images: Tensor, weight: Tensor, bias: Tensor, shape: Shape, rectified: bool
    ) -> Tensor:
        members, batch = len(weight), len(images) // len(weight)
        results = _blank(images, shape.outputs, shape.rows, shape.columns)
        winners = torch.empty_like(results, dtype=torch.int8)
        pixels, filters = images.movedim(1, -1).contiguous(), _halves(weight.movedim(2, -1))
        if shape.inputs % 8 == 0:  # or halves would be read in runs too short to be quick
            pixels = _halves(pixels)
        tiles = tiles_for("forward", shape)
        grid = *tiles.covering(batch * shape.rows * shape.columns, shape.outputs), members
        arguments = pixels, filters, bias.contiguous(), results, winners, batch, shape, rectified
        _launch("forward", grid, *arguments, **tiles.settings)
        context.save_for_backward(winners, pixels, weight)
        context.shape = shape
        return results

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (winners, pixels, weight), shape = context.saved_tensors, context.shape
        known = gradient.movedim(1, -1).contiguous(), winners, weight, shape
        by_images = _by_images(*known) if context.needs_input_grad[0] else None
        trains = any(context.needs_input_grad[1:])
        return by_images, *(_by_weights(*known, pixels) if trains else (None, None)), None, None


def _by_images(gradient: Tensor, winners: Tensor, weight: Tensor, shape: Shape) -> Tensor:
    members, batch, tiles = len(weight), len(gradient) // len(weight), tiles_for("by_images", shape)
    results = _blank(gradient, shape.inputs, shape.height, shape.width)
    grid = *tiles.covering(batch * shape.height * shape.width, shape.inputs), members
    filters = _halves(weight.movedim(1, -1))
    _launch("by_images", grid, gradient, winners, filters, results, batch, shape, **tiles.settings)
    return results


def _by_weights(
    gradient: Tensor, winners: Tensor, weight: Tensor, shape: Shape, pixels: Tensor
) -> tuple[Tensor, Tensor]:
    members, batch = len(weight), len(gradient) // len(weight)
    tiles, parts = tiles_for("by_weights", shape), ceil(batch * shape.rows * shape.columns / _SPAN)
    filters = weight.new_empty(members, parts, shape.outputs, *weight.shape[3:], shape.inputs)
    bias = weight.new_empty(members, parts, shape.outputs)
    down, across = tiles.covering(shape.outputs, shape.taps)
    arguments = gradient, winners, pixels, filters, bias, batch, parts, shape, _SPAN
    _launch("by_weights", (parts * across, down, members), *arguments, **tiles.settings)
    return filters.sum(1).movedim(-1, 2), bias.sum(1)


def _halves(values: Tensor) -> Tensor:
    results, count = values.new_empty(2, *values.shape, dtype=torch.bfloat16), values.numel()
    grid = (ceil(count / _HALVED_AT_ONCE),)
    _launch("halve", grid, values.contiguous(), results, count, _HALVED_AT_ONCE)
    return results


def _launch(kernel: str, grid: tuple[int, ...], *arguments: Any, **settings: int) -> None:
    from sigmahat.core import convolution_kernels  # torch for a CPU comes without Triton

    with torch.cuda.device_of(arguments[0]):
        getattr(convolution_kernels, kernel)[grid](*arguments, **settings)


def _blank(like: Tensor, *shape: int) -> Tensor:
    where: Any = {"dtype": like.dtype, "device": like.device}
    return torch.empty(len(like), *shape, memory_format=torch.channels_last, **where)


class Tiles(NamedTuple):
    """How a kernel divides its product among programs."""

    tall: int
    wide: int
    deep: int
    num_warps: int
    num_stages: int

    def covering(self, height: int, width: int) -> tuple[int, int]:
        return ceil(height / self.tall), ceil(width / self.wide)

    @property
    def settings(self) -> dict[str, int]:
        return dict(zip(self._fields, self, strict=True))


# For a layer with few taps, as a first one has; for one that is pooled; and for any other.
_TILES = {
    "forward": ((128, 32, 16, 4, 3), (128, 64, 32, 8, 3), (128, 64, 32, 4, 3)),
    "by_images": ((128, 32, 32, 4, 3), (128, 32, 32, 4, 3), (128, 64, 32, 4, 3)),
    "by_weights": ((32, 16, 32, 4, 3), (64, 64, 32, 4, 2), (64, 64, 32, 4, 3)),
}


def tiles_for(kernel: str, shape: Shape) -> Tiles:
    few, pooled, other = _TILES[kernel]
    return Tiles(*(few if shape.taps <= 32 else pooled if shape.window > 1 else other))
