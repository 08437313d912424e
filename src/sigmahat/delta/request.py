"""What a fit is asked for, and whether that fits in its memory."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch

from sigmahat.core.likelihoods import PerPosition
from sigmahat.delta.budget import Budget
from sigmahat.delta.eigensolver import TOLERANCE, least_vectors
from sigmahat.delta.estimators import ESTIMATORS, REFIT, matrices_of
from sigmahat.delta.problem import LEAST_SKETCH, Problem
from sigmahat.delta.row_spectrum import route_costs

LEAST_AUTO_RANK = 16
_TOLERANCE, _REFIT_TOLERANCE = 0.01, 0.03  # the latter's own error is far larger
_ENOUGH_ROWS, _ROWS_PER_EIGENPAIR = 2**15, 16
_LEAST_ROWS, _ROWS_PER_WEIGHT, _MOST_ROOTS = 2**11, 4, 2**10


@dataclass(frozen=True)
class Request:
    estimators: Sequence[str]
    rank: int | None
    """None to grow it until the bounds are within `tolerance`."""
    l2: float | None
    """None to infer it."""
    tolerance: float | None
    budget: Budget
    may_sketch: bool
    infers_noise: bool
    uneven: bool = False

    @property
    def named(self) -> list[str]:
        """The estimators that go by `l2`."""
        return [estimator for estimator in self.estimators if estimator != REFIT]

    @property
    def measures_influence(self) -> bool:
        """Leverages serve `refit`, and the noise of any estimator."""
        return REFIT in self.estimators or self.infers_noise

    @property
    def rounding_allowed(self) -> float:
        """Of the last eigenvalue. `refit` promises no bounds that would need more digits."""
        return TOLERANCE if self.named else 10 * TOLERANCE

    def tolerance_for(self, estimator: str) -> float:
        return self.tolerance or (_REFIT_TOLERANCE if estimator == REFIT else _TOLERANCE)

    @property
    def _names_the_ggn(self) -> bool:
        return any("ggn" in ESTIMATORS[estimator] for estimator in self.named)

    def rows_to_draw(self, problem: Problem) -> int | None:
        """Of a GGN that is sketched anyway and serves `refit` alone, if it has many more."""
        most = max(_ENOUGH_ROWS, _ROWS_PER_EIGENPAIR * (self.rank or 0))
        sketched = problem.ggn_rows < problem.fisher_rank and not self._names_the_ggn
        return most if sketched and len(problem.examples) * problem.ggn_rows > 1.5 * most else None

    def most_ggn_rows(self, problem: Problem) -> int | None:
        has_positions = isinstance(problem.likelihood, PerPosition)
        if problem.fisher_rank > _MOST_ROOTS or (has_positions and not self._names_the_ggn):
            # Each row takes a pass over all the outputs, so their number must not grow with those.
            rows = min(max(_LEAST_ROWS, _ROWS_PER_WEIGHT * problem.derivatives.size), _ENOUGH_ROWS)
            return max(LEAST_SKETCH, math.ceil(rows / len(problem.examples)))
        if self._names_the_ggn:
            return problem.affordable_rows if self.may_sketch else None
        return None if problem.affordable_rows == problem.fisher_rank else LEAST_SKETCH

    @property
    def matrices(self) -> list[str]:
        estimators = [*self.named, *[REFIT] * self.measures_influence]
        return list(dict.fromkeys(name for e in estimators for name in matrices_of(e, self.uneven)))

    def bytes_needed(self, problem: Problem, dtype: torch.dtype, rank: int) -> int:
        derivatives, size = problem.derivatives, problem.derivatives.size

        def floats(matrix: str) -> int:
            if matrix == "hessian":
                return least_vectors(rank, size) * size
            rows = len(problem.examples) * (problem.ggn_rows if matrix == "ggn" else 1)
            costs = route_costs(rows, size, derivatives.row_floats, rank)
            return min(cost.held + cost.solver for cost in costs.values())

        most = max(map(floats, self.matrices))
        return self.budget.needed_for(most * dtype.itemsize, len(self.matrices))

    def largest_rank(self, problem: Problem, dtype: torch.dtype) -> int:
        """The most that fits in the budget."""
        ranks = range(1, problem.derivatives.size + 1)
        return bisect_right(
            ranks, self.budget.total, key=lambda rank: self.bytes_needed(problem, dtype, rank)
        )

    def require_room(self, problem: Problem, dtype: torch.dtype) -> None:
        """The advice allows for float64, which a fit may find that it needs."""
        rank = self.rank or LEAST_AUTO_RANK
        if self.bytes_needed(problem, dtype, rank) <= self.budget.total:
            return
        largest = self.largest_rank(problem, torch.float64)
        ways_out = [f"lower rank to {largest}"] * bool(largest)
        if len(problem.derivatives.weights) > 2:
            ways_out.append("choose fewer weights (weights='last_layer')")
        self.budget.require(
            self.bytes_needed(problem, torch.float64, rank),
            f"Rank {rank} with {problem.derivatives.size:,} weights",
            *ways_out,
        )


def checked_rank(rank: Any) -> int:
    if not isinstance(rank, Integral) or int(rank) < 1:
        raise ValueError(f"rank must be a whole number of at least 1, or 'auto', not {rank!r}.")
    return int(rank)


def checked_l2(l2: Any) -> float:
    if not isinstance(l2, Real) or not 0 < float(l2) < math.inf:
        raise ValueError(
            f"l2 must be positive, not {l2!r}: without it a network's curvature has no inverse. "
            "For a model trained with no L2 penalty, use l2='auto'."
        )
    return float(l2)
