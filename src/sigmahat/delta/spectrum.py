"""What is known about a curvature matrix: its top K eigenpairs, and limits on the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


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

    def rounding(self, l2: float) -> float:
        """The rounding of the first eigenvalue, as a share of the last one."""
        smallest = self.ceiling(len(self.values)) + l2
        return torch.finfo(self.vectors.dtype).eps * self.ceiling(1) / smallest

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
