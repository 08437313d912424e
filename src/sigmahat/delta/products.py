"""Large matrix products, which are most of the Delta method's work."""

import numpy as np
import torch
from torch import Tensor

from sigmahat.core.examples import spans

_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for matrices. Only `left` may be copied, so put the larger one on the right.

    torch's own product is MKL's, which runs at half of oneDNN's speed on AMD processors.
    """
    worthwhile = min(*left.shape, right.shape[1]) >= 32 and left.numel() * right.shape[1] > 2e7
    if _ONEDNN and worthwhile and left.is_cpu and left.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


def large_zeros(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """NumPy asks for huge pages and torch does not, so its gigabytes take seconds to touch."""
    if device.type != "cpu":
        return torch.zeros(rows, columns, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros((rows, columns), f"f{dtype.itemsize}"))


def add_gram(gram: Tensor, rows: Tensor) -> None:
    """Add `rows @ rows.T` to the upper triangle of `gram`: half the work of the full product."""
    for band in spans(len(rows), 512):
        gram[band, band.start :] += matmul(rows[band], rows[band.start :].T)


def mirror(gram: Tensor) -> None:
    """Complete what `add_gram` left out."""
    for band in spans(len(gram), 512):
        gram[band.stop :, band] = gram[band, band.stop :].T
