"""Convolutions of images, for one network or for a stack whose batches lie end to end."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

Pair = Sequence[int]


@torch.overrides.wrap_torch_function(lambda images, *_: (images,))
def stacked_conv2d(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Tensor:
    """`conv2d` with a weight [members, *shape], as one batched product with the images' patches."""
    assert groups == 1
    patches = images.permute(0, 2, 3, 1)
    if any(padding):
        patches = functional.pad(patches, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    for axis, size in enumerate(weight.shape[3:]):
        patches = patches.unfold(axis + 1, dilation[axis] * (size - 1) + 1, stride[axis])
        if dilation[axis] > 1:
            patches = patches[..., :: dilation[axis]]
    # Channels go last on both sides, so that copying a patch reads whole runs of memory.
    filters = weight.permute(0, 1, 3, 4, 2).flatten(2)
    rows = patches.permute(0, 1, 2, 4, 5, 3).reshape(len(weight), -1, filters.shape[2])
    outputs = rows.bmm(filters.mT).view(*patches.shape[:3], -1).permute(0, 3, 1, 2)
    return outputs if bias is None else outputs + bias_by_image(bias, len(images))


def bias_by_image(bias: Tensor, images: int) -> Tensor:
    """Of one network [channels] or of a stack [members, channels], to add to a batch."""
    if bias.ndim == 2:
        bias = bias[:, None].expand(-1, images // len(bias), -1).flatten(0, 1)
    return bias[..., None, None]
