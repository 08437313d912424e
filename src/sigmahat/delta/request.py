"""What a fit is asked for, and whether that fits in its memory."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch

from sigmahat.core.choices import require_choice
from sigmahat.core.likelihoods import PerPosition
from sigmahat.delta.budget import Budget
from sigmahat.delta.eigensolver import TOLERANCE, least_vectors
from sigmahat.delta.estimators import EIGENPAIRS, ESTIMATORS, KRONECKER, REFIT, matrices_of
from sigmahat.delta.problem import LEAST_SKETCH, Problem
from sigmahat.delta.row_spectrum import Cost, cheapest_route, route_costs

LEAST_AUTO_RANK, TYPICAL_AUTO_RANK = 16, 512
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
    curvature: str = "auto"
    uneven: bool = False
    most_work: float | None = None
    """Multiply-adds, past which K stops growing."""

    def __post_init__(self) -> None:
        require_choice("curvature", self.curvature, ("auto", EIGENPAIRS, KRONECKER))
        if self.curvature == KRONECKER and self.needs_eigenpairs:
            raise ValueError(
                "Kronecker curvature has no rank, and no Hessian for 'hessian' and 'sandwich'. "
                "Leave those out, or leave out curvature=."
            )

    @property
    def needs_eigenpairs(self) -> bool:
        return self.rank is not None or "hessian" in self.matrices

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

    def _costs(self, problem: Problem, rank: int) -> Iterator[dict[str, Cost]]:
        """Of each matrix but the Hessian, by route."""
        derivatives = problem.derivatives
        for matrix in set(self.matrices) - {"hessian"}:
            rows = len(problem.examples) * (problem.ggn_rows if matrix == "ggn" else 1)
            yield route_costs(rows, derivatives.size, derivatives.row_floats, rank)

    def bytes_needed(self, problem: Problem, dtype: torch.dtype, rank: int) -> int:
        size = problem.derivatives.size
        floats = [min(c.held + c.solver for c in e.values()) for e in self._costs(problem, rank)]
        floats += [least_vectors(rank, size) * size] * ("hessian" in self.matrices)
        return self.budget.needed_for(max(floats) * dtype.itemsize, len(self.matrices))

    def work(self, problem: Problem, rank: int) -> float | None:
        """The multiply-adds for this many eigenpairs, or None if they don't fit in the budget."""
        dtype, size = problem.derivatives.dtype, problem.derivatives.size
        if size * min(rank, len(problem.examples)) * dtype.itemsize > self.budget.total:
            return None  # without multiplying out a row to see its layout
        if self.bytes_needed(problem, dtype, rank) > self.budget.total:
            return None
        floats = self.budget.for_matrix(len(self.matrices)).for_search // dtype.itemsize
        return sum(each[cheapest_route(each, floats)].work for each in self._costs(problem, rank))

    def largest_rank(self, problem: Problem, dtype: torch.dtype) -> int:
        """The most that fits in the budget, and in the time if there is a limit."""

        def is_too_large(rank: int) -> bool:
            if self.bytes_needed(problem, dtype, rank) > self.budget.total:
                return True
            return (self.work(problem, rank) or 0) > self.most_work if self.most_work else False

        return bisect_right(range(1, problem.derivatives.size + 1), False, key=is_too_large)

    def require_room(self, problem: Problem, dtype: torch.dtype) -> None:
        """The advice allows for float64, which a fit may find that it needs."""
        rank = self.rank or LEAST_AUTO_RANK
        if self.bytes_needed(problem, dtype, rank) <= self.budget.total:
            return
        largest = self.largest_rank(problem, torch.float64)
        ways_out = [f"lower rank to {largest}"] * bool(largest)
        if len(problem.derivatives.weights) > 2:
            ways_out.append("choose fewer weights (weights='last_layer')")
        if self.rank and "hessian" not in self.matrices:
            ways_out.append("leave out rank= for Kronecker curvature")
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
