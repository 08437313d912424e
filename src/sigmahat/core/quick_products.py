"""The quickest library for float32 matrix products on this processor."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from sigmahat.core.devices import has_gpu
from sigmahat.core.precision import matmul_precision


def quick_products(device: torch.device) -> AbstractContextManager[None]:
    """Send float32 products on the CPU to oneDNN, which is twice as fast as MKL on AMD processors.

    torch does so only when it is allowed to round to bfloat16. oneDNN takes that liberty only on
    processors with AMX, so on the others the products stay true float32.
    """
    # The switch would also let another thread's products on a GPU round.
    is_safe = device.type == "cpu" and _onednn_is_exact() and not has_gpu()
    return matmul_precision("medium") if is_safe else nullcontext()


@cache
def _onednn_is_exact() -> bool:
    has: Any = getattr(torch.cpu, "get_capabilities", dict)()
    if not has.get("avx512_bf16") or has.get("amx_tile") or has.get("avx10_2"):
        return False
    # Multiplying by the identity keeps every digit, unless something was rounded on the way.
    values = torch.linspace(1, 2, 2 * 256 * 256, dtype=torch.float32, device="cpu").view(2, 256, -1)
    identity = torch.eye(256).to(values).repeat(2, 1, 1)
    with matmul_precision("medium"):
        products = [values @ identity, identity @ values, values @ identity[0]]
    return all(product.equal(values) for product in products)
