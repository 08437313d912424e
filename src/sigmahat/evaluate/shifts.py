"""Inputs that drift away from the training data, on which σ ought to grow."""

from collections.abc import Iterator

import torch
from scipy.ndimage import rotate
from torch import Tensor
from torch.nn.functional import interpolate

NOISE = (0, 0.25, 0.5, 1, 2)
"""In standard deviations of the inputs."""
DEGREES = (0, 15, 30, 45, 60, 90)


def shifted(inputs: Tensor) -> Iterator[tuple[str, float, Tensor]]:
    """The kind of shift, its size, and the inputs. Only images [n, C, H, W] are rotated."""
    if not inputs.is_floating_point():
        return
    spread = inputs.std(0, correction=0) if inputs.ndim == 2 else inputs.std(correction=0)
    noise = spread * torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0))
    for size in NOISE:
        yield "noise", size, inputs + size * noise
    for angle in DEGREES if inputs.ndim == 4 else ():
        turned = rotate(inputs.numpy(), angle, axes=(3, 2), reshape=False, order=1)
        yield "rotation", angle, torch.from_numpy(turned)


def resembling(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Images of another set, as [n, channels, height, width] of `shape`."""
    if images.shape[1] != shape[0]:
        images = images.mean(1, keepdim=True).expand(-1, shape[0], -1, -1)
    return interpolate(images, shape[1:], mode="bilinear", antialias=True)
