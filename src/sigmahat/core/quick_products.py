"""The quickest library for float32 matrix products on this processor."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from sigmahat.core.turns import own_turn


def quick_products(device: torch.device) -> AbstractContextManager[None]:
    """Send float32 products on the CPU to oneDNN, which is twice as fast as MKL on AMD processors.

    torch does so only when it is allowed to round to bfloat16. oneDNN takes that liberty only on
    processors with AMX, so on the others the products stay true float32.
    """
    return _through_onednn() if device.type == "cpu" and _onednn_is_exact() else nullcontext()


@contextmanager
def _through_onednn() -> Iterator[None]:
    backend: Any = torch.backends.mkldnn
    with own_turn():
        before = backend.matmul.fp32_precision
        try:
            backend.matmul.fp32_precision = "bf16"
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
