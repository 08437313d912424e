"""The spectrum of Σ rᵀr over n rows of P weights, by the cheapest route that fits in memory.

weights   accumulate the P × P matrix in one pass
kernel    form the n × n matrix of the rows' inner products, which has the same eigenvalues
stored    multiply by the rows themselves, when K is small beside both n and P
streamed  the same, computing the rows afresh for each product
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sigmahat.delta.eigensolver import Eigensolver, Operator, least_vectors
from sigmahat.delta.products import add_gram, large_zeros, matmul, mirror
from sigmahat.delta.row_matrix import RowMatrix
from sigmahat.delta.rows import Rows
from sigmahat.delta.spectrum import Spectrum

_BAND_ROWS = 2048  # enough for a product to run at full speed
_BLOCK, _STREAMED_BLOCK = 64, 192
_RECOMPUTING = 2000  # about what a row costs to compute, in multiply-adds per weight


class Cost(NamedTuple):
    work: float
    """Multiply-adds."""
    held: int
    """Floats, besides the solver's."""
    solver: int


def route_costs(n: int, p: int, row: int, rank: int) -> dict[str, Cost]:
    """`row` is the floats that one row takes with its dense layers left as factors."""
    products = 3 * rank + _BLOCK
    passes = 1 + products // _STREAMED_BLOCK
    in_p, in_n = (min(least_vectors(rank), 5 * size) * size for size in (p, n))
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
        row, floats = sum(map(sum, matrix.layout)), room // matrix.dtype.itemsize
        self._scratch, rank = floats // 8, min(planned_rank, matrix.height, matrix.width)
        costs = route_costs(matrix.height, matrix.width, row, rank)
        self._route = cheapest_route(costs, floats - self._scratch)
        # A product with a dense layer's rows passes through [rows, its outputs, vectors].
        self._widest = max(widths[-1] if len(widths) > 1 else 1 for widths in matrix.layout)
        self._band = max(1, min(_BAND_ROWS, self._scratch // (2 * row + self._widest * _BLOCK)))
        spare = floats - self._scratch - costs[self._route].held
        self._solver = Eigensolver(self._operator(), spare * matrix.dtype.itemsize)

    def top(self, rank: int, l2: float) -> Spectrum:
        matrix = self._matrix
        most = min(matrix.height, matrix.width)
        values, vectors, residual, _ = self._solver.top(min(rank, most), l2)
        if self._route == "kernel":
            values, vectors = self._lift(values, vectors)
        values = values.double().cpu().clamp_min(0)
        return Spectrum(values, vectors, rank >= most, matrix.slack, matrix.trace, residual)

    def _operator(self) -> Operator:
        matrix = self._matrix
        operator = partial(Operator, dtype=matrix.dtype, device=matrix.device)
        if self._route == "streamed":
            times = partial(self._times, lambda: matrix.bands(self._band))
            return operator(matrix.width, times=times, block=_STREAMED_BLOCK)
        if self._route != "weights":
            self._stored = list(matrix.bands(self._band))
        if self._route == "stored":
            times = partial(self._times, lambda: self._stored)
            return operator(matrix.width, times=times, block=_BLOCK)
        gram = self._weight_gram() if self._route == "weights" else self._kernel()
        return operator(len(gram), times=lambda v: matmul(v, gram), block=_BLOCK, matrix=gram)

    def _zeros(self, rows: int, columns: int) -> Tensor:
        return large_zeros(rows, columns, self._matrix.dtype, self._matrix.device)

    def _times(self, bands: Callable[[], Iterable[Rows]], vectors: Tensor) -> Tensor:
        product, mean = self._zeros(*vectors.shape), self._matrix.mean
        # Dense layers bound how many vectors go through a band at once.
        groups = [part.T.contiguous() for part in vectors.split(self._vectors_at_once)]
        for band in bands():
            for columns, total in zip(groups, product.split(self._vectors_at_once), strict=True):
                band.add_combinations(total, band.times(columns))
        return product if mean is None else product.addr_(vectors @ mean, mean, alpha=-1)

    @property
    def _vectors_at_once(self) -> int:
        return max(_BLOCK, self._scratch // (2 * self._band * self._widest))

    def _weight_gram(self) -> Tensor:
        matrix = self._matrix
        gram = self._zeros(matrix.width, matrix.width)
        for band in matrix.bands(max(1, min(_BAND_ROWS, self._scratch // (4 * matrix.width)))):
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

    def _lift(self, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """From eigenvectors of the n × n matrix to those of the P × P one."""
        if self._matrix.mean is not None:
            vectors = vectors - vectors.mean(0)
        lifted, step = self._zeros(len(values), self._matrix.width), self._vectors_at_once
        for rows, band in self._placed_bands():
            for total, part in zip(lifted.split(step), vectors[rows].split(step, 1), strict=True):
                band.add_combinations(total, part[None])
        # A direction whose eigenvalue is lost in rounding belongs to the remainder.
        real = values > 8 * torch.finfo(values.dtype).eps * values[0]
        lifted *= torch.where(real, 1 / lifted.norm(dim=1), 0)[:, None]
        return values * real, lifted.T.contiguous()
