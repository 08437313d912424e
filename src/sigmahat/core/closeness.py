"""Whether two ways of computing a tensor agree."""

import math

from torch import Tensor


def are_close(found: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Relative to the size of `expected`, both overall and in the worst value."""
    if found.shape != expected.shape:
        return False
    found, expected = found.cpu().double(), expected.cpu().double()
    return not found.numel() or all(
        found.dist(expected, p) <= tolerance * expected.norm(p) + 1e-30 for p in (2, math.inf)
    )
