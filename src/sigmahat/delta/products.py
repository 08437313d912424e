"""Large matrix products, which are most of the Delta method's work."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmahat.core.examples import spans


def quick_products() -> AbstractContextManager[None]:
    """Send float32 products on the CPU to oneDNN, which is twice as fast as MKL on AMD processors.

    torch does so only when it is allowed to round to bfloat16. oneDNN takes that liberty only on
    processors with AMX, so on the others the products stay true float32.
    """
    return _through_onednn() if _onednn_is_exact() else nullcontext()


@contextmanager
def _through_onednn() -> Iterator[None]:
    backend: Any = torch.backends.mkldnn
    if (before := backend.matmul.fp32_precision) == "bf16":  # whoever set it will put it back
        yield
        return
    backend.matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        backend.matmul.fp32_precision = before


@cache
def _onednn_is_exact() -> bool:
    has: Any = getattr(torch.cpu, "get_capabilities", dict)()
    if not has.get("avx512_bf16") or has.get("amx_tile") or has.get("avx10_2"):
        return False
    # Multiplying by the identity keeps every digit, unless something was rounded on the way.
    values = torch.linspace(1, 2, 2 * 256 * 256, dtype=torch.float32, device="cpu").view(2, 256, -1)
    identity = torch.eye(256).to(values).repeat(2, 1, 1)
    with _through_onednn():
        products = [values @ identity, identity @ values, values @ identity[0]]
    return all(product.equal(values) for product in products)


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
