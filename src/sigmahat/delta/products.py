"""Large matrices and their Gram products."""

import numpy as np
import torch
from torch import Tensor

from sigmahat.core.inputs import spans


def large_zeros(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """NumPy asks for huge pages and torch does not, so its gigabytes take seconds to touch."""
    if device.type != "cpu":
        return torch.zeros(rows, columns, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros((rows, columns), f"f{dtype.itemsize}"))


def large_copy(matrix: Tensor) -> Tensor:
    """A contiguous one."""
    return large_zeros(len(matrix), matrix.shape[1], matrix.dtype, matrix.device).copy_(matrix)


def add_gram(gram: Tensor, rows: Tensor) -> None:
    """Add `rows @ rows.T` to the upper triangle of `gram`: half the work of the full product."""
    for band in spans(len(rows), 512):
        gram[band, band.start :].addmm_(rows[band], rows[band.start :].T)


def mirror(gram: Tensor) -> None:
    """Complete what `add_gram` left out."""
    for band in spans(len(gram), 512):
        gram[band.stop :, band] = gram[band, band.stop :].T
