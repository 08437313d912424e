"""The spectrum of Σ rᵀr over n rows of P weights, by the cheapest route that fits in memory.

weights   accumulate the P × P matrix in one pass
kernel    form the n × n matrix of the rows' inner products, which has the same eigenvalues
stored    multiply by the rows themselves, when K is small beside both n and P
streamed  the same, computing the rows afresh for each product
"""

from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sigmahat.delta.band_products import BandProducts
from sigmahat.delta.eigensolver import Eigensolver, Operator, least_vectors
from sigmahat.delta.products import add_gram, large_zeros, matmul, mirror
from sigmahat.delta.row_matrix import RowMatrix
from sigmahat.delta.rows import Rows
from sigmahat.delta.spectrum import Spectrum

_BLOCK, _STREAMED_BLOCK = 48, 192
_RECOMPUTING = 2000  # about what a row costs to compute, in multiply-adds per weight


class Cost(NamedTuple):
    work: float
    """Multiply-adds."""
    held: int
    """Floats, besides the solver's."""
    solver: int


def route_costs(n: int, p: int, row: int, rank: int) -> dict[str, Cost]:
    """`row` is the floats that one row takes with its dense layers left as factors."""
    rank = min(rank, n, p)
    products = 2 * rank + _BLOCK
    passes = 1 + products // _STREAMED_BLOCK
    in_p, in_n = (least_vectors(rank, size) * size for size in (p, n))
    kernel_work = n * n * (row / 2 + products) + n * p * rank
    return {
        "weights": Cost(n * p * p / 2 + p * p * products, p * p, in_p),
        "kernel": Cost(kernel_work, n * (row + n) + 2 * p * rank, in_n),
        "stored": Cost(2 * n * p * products, n * row, in_p),
        "streamed": Cost(n * p * (2 * products + passes * _RECOMPUTING), 0, in_p),
    }


def cheapest_route(costs: dict[str, Cost], floats: int) -> str:
    fitting = [name for name, cost in costs.items() if cost.held + cost.solver <= floats]
    return min(fitting or ["streamed"], key=lambda name: costs[name].work)


class RowSpectrum:
    def __init__(self, matrix: RowMatrix, planned_rank: int, room: int) -> None:
        self._matrix = matrix
        self._stored: list[Rows] = []
        self._products = BandProducts(matrix, room // 8)
        self._floats, costs = room * 7 // 8 // matrix.dtype.itemsize, self._costs(planned_rank)
        self._route = cheapest_route(costs, self._floats)
        spare = self._floats - costs[self._route].held
        self._solver = Eigensolver(self._operator(), spare * matrix.dtype.itemsize)

    def _costs(self, rank: int) -> dict[str, Cost]:
        n, p = self._matrix.height, self._matrix.width
        return route_costs(n, p, sum(map(sum, self._matrix.layout)), rank)

    def has_room_for(self, rank: int) -> bool:
        cost = self._costs(rank)[self._route]
        return cost.held + cost.solver <= self._floats

    def top(self, rank: int, l2: float) -> Spectrum:
        matrix = self._matrix
        most = min(matrix.height, matrix.width)
        values, vectors, residual, _ = self._solver.top(min(rank, most), l2)
        complete = rank >= most
        if self._route == "kernel":
            # A direction whose eigenvalue is lost in rounding belongs to the remainder.
            real = max(1, int((values > 8 * torch.finfo(values.dtype).eps * values[0]).sum()))
            complete |= real < len(values)
            values, vectors = values[:real], self._lift(vectors[:, :real])
        return Spectrum(
            values.double().cpu().clamp_min(0), vectors, complete, matrix.trace, residual
        )

    def _operator(self) -> Operator:
        matrix = self._matrix
        operator = partial(Operator, dtype=matrix.dtype, device=matrix.device)
        if self._route == "streamed":
            return operator(matrix.width, times=self._products.times, block=_STREAMED_BLOCK)
        if self._route != "weights":
            self._stored = list(self._products.bands())
        if self._route == "stored":
            times = partial(self._products.times, stored=self._stored)
            return operator(matrix.width, times=times, block=_BLOCK)
        gram = self._weight_gram() if self._route == "weights" else self._kernel()
        return operator(len(gram), times=lambda v: matmul(v, gram), block=_BLOCK, matrix=gram)

    def _zeros(self, rows: int, columns: int) -> Tensor:
        return large_zeros(rows, columns, self._matrix.dtype, self._matrix.device)

    def _weight_gram(self) -> Tensor:
        matrix = self._matrix
        gram = self._zeros(matrix.width, matrix.width)
        for band in self._products.bands(dense=True):
            add_gram(gram, band.dense()[0].T.contiguous())
        mirror(gram)
        return gram if matrix.mean is None else gram.addr_(matrix.mean, matrix.mean, alpha=-1)

    def _placed_bands(self) -> list[tuple[slice, Rows]]:
        bands = self._stored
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
        lifted, step = (
            self._zeros(vectors.shape[1], self._matrix.width),
            self._products.vectors_at_once,
        )
        for rows, band in self._placed_bands():
            for total, part in zip(lifted.split(step), vectors[rows].split(step, 1), strict=True):
                band.add_combinations(total, part[None])
        return torch.nn.functional.normalize(lifted, eps=1e-30, out=lifted).T.contiguous()
