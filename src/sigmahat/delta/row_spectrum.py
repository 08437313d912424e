"""The spectrum of Σ rᵀr over n rows of P weights, by the cheapest route that fits in memory.

weights   accumulate the P × P matrix in one pass
kernel    form the n × n matrix of the rows' inner products, which has the same eigenvalues
stored    multiply by the rows themselves, when K is small beside both n and P
streamed  the same, computing afresh for each product the rows that there is no room for
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sigmahat.core.inputs import spread_over
from sigmahat.delta.band_products import BandProducts
from sigmahat.delta.budget import MatrixBudget
from sigmahat.delta.eigensolver import Eigensolver, Operator, ample_vectors, least_vectors
from sigmahat.delta.products import add_gram, large_copy, large_zeros, mirror
from sigmahat.delta.row_matrix import RowMatrix
from sigmahat.delta.rows import Rows
from sigmahat.delta.spectrum import Spectrum
from sigmahat.delta.unit_gram import gram_by_units, gram_work

_BLOCK, _STREAMED_BLOCK = 48, 192
_CHECKED_PAIRS = 16  # the last ones, and as many of the others
_NEGLIGIBLE = 1e-7  # of λ
_RECOMPUTING = 2000  # about what a row costs to compute, in multiply-adds per weight


class Cost(NamedTuple):
    work: float
    """Multiply-adds."""
    held: int
    """Floats, besides the solver's."""
    solver: int


def route_costs(n: int, p: int, row: int, rank: int, gram: float | None = None) -> dict[str, Cost]:
    """`row` is the floats that one row takes with its dense layers left as factors. `gram` is the
    work of the P × P matrix, if that needn't be formed row by row."""
    rank = min(rank, n, p)
    products = 2 * rank + _BLOCK
    passes = 1 + products // _STREAMED_BLOCK
    in_p, in_n = (least_vectors(rank, size) * size for size in (p, n))
    kernel_work = n * n * (row / 2 + products) + n * p * rank
    return {
        "weights": Cost((gram or n * p * p / 2) + p * p * products, p * p, in_p),
        "kernel": Cost(kernel_work, n * (row + n) + 2 * p * rank, in_n),
        "stored": Cost(2 * n * p * products, n * row, in_p),
        "streamed": Cost(n * p * (2 * products + passes * _RECOMPUTING), 0, in_p),
    }


def cheapest_route(costs: dict[str, Cost], floats: int) -> str:
    fitting = [name for name, cost in costs.items() if cost.held + cost.solver <= floats]
    return min(fitting or ["streamed"], key=lambda name: costs[name].work)


def _costs(matrix: RowMatrix, rank: int) -> dict[str, Cost]:
    return route_costs(matrix.height, matrix.width, matrix.row_floats, rank, gram_work(matrix))


def goes_by_units(matrix: RowMatrix, rank: int, budget: MatrixBudget) -> bool:
    """Whether the work goes with the number of examples, and not of rows."""
    floats = budget.for_search // matrix.dtype.itemsize
    return bool(gram_work(matrix)) and cheapest_route(_costs(matrix, rank), floats) == "weights"


def _block(rank: int, recomputing: bool) -> int:
    """A search takes about 2K products and five blocks more, so a small K wants small blocks."""
    return _STREAMED_BLOCK if recomputing else min(_BLOCK, 16 * (1 + rank // 128))


class RowSpectrum:
    def __init__(self, matrix: RowMatrix, planned_rank: int, budget: MatrixBudget) -> None:
        self._matrix, self._planned_rank, itemsize = matrix, planned_rank, matrix.dtype.itemsize
        self._products = BandProducts(matrix, budget.for_bands)
        self._floats, costs = budget.for_search // itemsize, _costs(matrix, planned_rank)
        self._route = cheapest_route(costs, self._floats)
        held, kept = costs[self._route].held, matrix.survey.kept_bytes // itemsize
        if self._route in ("stored", "kernel") and matrix.is_kept:
            kept -= matrix.height * matrix.row_floats  # the same memory
        # With just the least that it needs a search restarts often, which is the greater cost.
        if held + kept + 3 * costs[self._route].solver // 2 > self._floats:
            matrix.survey.kept, kept = None, 0
        if self._route in ("stored", "kernel"):
            self._products.store(matrix.height, planned_rank)
        elif self._route == "streamed" and not matrix.survey.kept:
            kept = self._store_what_fits(costs[self._route])
        self._floats -= kept
        self._solver = Eigensolver(self._operator(), (self._floats - held) * itemsize)

    def _store_what_fits(self, cost: Cost) -> int:
        """Returns the floats that this takes."""
        matrix, rank = self._matrix, self._planned_rank
        solver = max(cost.solver, ample_vectors(rank, _STREAMED_BLOCK) * matrix.width)
        rows = max(0, min(matrix.height, (self._floats - solver) // matrix.row_floats))
        if rows:
            self._products.store(rows, rank)
        return rows * matrix.row_floats

    def has_room_for(self, rank: int) -> bool:
        cost = _costs(self._matrix, rank)[self._route]
        return cost.held + cost.solver <= self._floats

    def top(self, rank: int, l2: float) -> Spectrum:
        matrix = self._matrix
        most = min(matrix.height, matrix.width)
        values, vectors, residual, _ = self._solver.top(min(rank, most), l2)
        complete = rank >= most
        # A direction whose eigenvalue is lost in rounding belongs to the remainder. Outside the
        # kernel route that just saves room, so it is done only where it can make no difference.
        rounding = 8 * torch.finfo(values.dtype).eps * values[0]
        if self._route == "kernel" or (not residual and rounding < _NEGLIGIBLE * l2):
            real = max(1, int((values > rounding).sum()))
            complete |= real < len(values)
            values, vectors = values[:real], vectors[:, :real].contiguous()
        if self._route == "kernel":
            vectors = self._lift(vectors)
        return Spectrum(
            values.double().cpu().clamp_min(0), vectors, complete, matrix.trace, residual
        )

    def measured_rounding(self, found: Spectrum, l2: float) -> float:
        """What rounding added to the relative residuals, by one product in float64. It weighs
        most on the last pairs."""
        count = len(found.values)
        few = min(_CHECKED_PAIRS, 1 + count // 32)  # which fit in the room that the search had
        pairs = torch.cat([spread_over(count, few), torch.arange(count - few, count)])
        vectors = found.vectors[:, pairs].double().contiguous()
        values = found.values[pairs].to(vectors)
        errors = self._products.times(vectors).addcmul_(vectors, values, value=-1)
        residual = float((errors.norm(dim=0) / (values + l2)).max())
        return math.sqrt(max(0, residual**2 - found.residual**2))

    def _operator(self) -> Operator:
        matrix = self._matrix
        if self._route in ("stored", "streamed"):
            block = _block(self._planned_rank, self._route == "streamed" and not matrix.survey.kept)
            times = self._products.times
            return Operator(
                matrix.width, matrix.dtype, matrix.device, lambda v: times(large_copy(v.T)).T, block
            )
        gram = self._weight_gram() if self._route == "weights" else self._kernel()
        return Operator.of(gram, self._planned_rank)

    def _zeros(self, rows: int, columns: int) -> Tensor:
        return large_zeros(rows, columns, self._matrix.dtype, self._matrix.device)

    def _weight_gram(self) -> Tensor:
        matrix = self._matrix
        gram = gram_by_units(matrix) if gram_work(matrix) else None
        if gram is None:
            gram = self._zeros(matrix.width, matrix.width)
            for band in self._products.dense_bands():
                add_gram(gram, band.T.contiguous())
            mirror(gram)
        return gram if matrix.mean is None else gram.addr_(matrix.mean, matrix.mean, alpha=-1)

    def _placed_bands(self) -> list[tuple[slice, Rows]]:
        bands = self._products.stored
        edges = pairwise(accumulate((band.count for band in bands), initial=0))
        return [(slice(*edge), band) for edge, band in zip(edges, bands, strict=True)]

    def _kernel(self) -> Tensor:
        gram, bands = self._zeros(self._matrix.height, self._matrix.height), self._placed_bands()
        for first, (rows, band) in enumerate(bands):
            for columns, other in bands[first:]:
                tile = band.kernel(other)
                gram[rows, columns], gram[columns, rows] = tile, tile.T
        if self._matrix.mean is not None:
            gram -= gram.mean(0, keepdim=True)
            gram -= gram.mean(1, keepdim=True)
        return gram

    def _lift(self, vectors: Tensor) -> Tensor:
        """From eigenvectors of the n × n matrix to those of the P × P one."""
        if self._matrix.mean is not None:
            vectors = vectors - vectors.mean(0)
        lifted = self._zeros(self._matrix.width, vectors.shape[1])
        for rows, band in self._placed_bands():
            band.add_combinations(lifted, vectors[None, rows])
        squares = sum(part.square().sum(0).double() for part in lifted.split(4096))
        return lifted.div_(torch.as_tensor(squares).sqrt().clamp_min(1e-30).to(lifted))
