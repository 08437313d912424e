"""What is known about a curvature matrix: its top K eigenpairs, and limits on the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_FLOAT32_RANGE = 1e4  # float32 rounds λ₁ by 0.1% of an eigenvalue that is this much smaller
_FLOAT32_BLUR = 8 * torch.finfo(torch.float32).eps


@dataclass(frozen=True, eq=False)
class Spectrum:
    """λ is not included, so that it can change without another pass over the data."""

    values: Tensor
    """[K] in float64, descending. Negative ones, which a Hessian can have, are raised to zero."""
    vectors: Tensor
    """[P, K]"""
    complete: bool
    """Whether all other eigenvalues are zero."""
    trace: float | None = None
    residual: float = 0.0
    lowest: float = 0.0
    """The lowest eigenvalue that the solver met, before it was raised to zero."""
    spill: float = 0.0
    """How far an eigenvalue that was not found could lie above the last one: the trace, outside
    the vectors' span, of the rows that took no part in the search."""

    def limit(self, rank: int) -> float:
        """Every eigenvalue after the first `rank` lies between zero and this."""
        return max(self.ceiling(rank), self.ceiling(len(self.values)) + self.spill)

    def ceiling(self, rank: int) -> float:
        """The eigenvalue number `rank`, or zero if there is none beyond it."""
        if rank >= len(self.values) and self.complete:
            return 0.0
        return float(self.values[:rank][-1])

    def lost_in_rounding(self, l2: float) -> bool:
        """Whether the last eigenvalue is too small beside the first for the precision."""
        return self._out_of_range(self.ceiling(len(self.values)) + l2)

    def blur(self, l2: float) -> float:
        """The share of ‖f‖² by which rounding can move the remainder, where that matters."""
        return _FLOAT32_BLUR if self._out_of_range(l2) else 0.0

    def _out_of_range(self, value: float) -> bool:
        return self.vectors.dtype == torch.float32 and self.ceiling(1) > _FLOAT32_RANGE * value

    def truncated(self, rank: int) -> "Spectrum":
        if rank >= len(self.values):
            return self
        vectors = self.vectors[:, :rank].contiguous()
        return replace(self, values=self.values[:rank], vectors=vectors, complete=False)

    def remainder(self, norms: Tensor, squares: Tensor) -> Tensor:
        """‖f‖² less its part in the span of the vectors, from the squared projections [.., K]."""
        if squares.shape[-1] == len(self.vectors):
            return torch.zeros_like(norms)
        return (norms - squares.sum(-1)).clamp_min(0)

    def transform(self, rows: Tensor, function: Callable[[Tensor], Tensor], rest: float) -> Tensor:
        """`rows` times a function of the matrix, with `rest` for every eigenvalue beyond K."""
        elsewhere = function(torch.tensor(rest, dtype=torch.float64)).item()
        if self.vectors.shape[0] == self.vectors.shape[1]:
            elsewhere = 0.0
        factors = (function(self.values) - elsewhere).to(self.vectors)
        return elsewhere * rows + (rows @ self.vectors * factors) @ self.vectors.T
