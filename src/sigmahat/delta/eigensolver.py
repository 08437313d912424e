"""The largest eigenpairs of a symmetric matrix that is known by its products with blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sigmahat.core.inputs import spans
from sigmahat.core.progress import progress_bar
from sigmahat.delta.products import large_zeros

TOLERANCE = 1e-3
"""On ‖Aq − μq‖ / (μ + λ), which bounds the relative error of an eigenvalue."""
_DENSE_COPIES = 5  # the matrix, its eigenvectors, LAPACK's workspace and the result
_BLOCKS_IN_ROOM = 16
_MOST_PRODUCTS = 40  # per eigenpair; two or three are usual


@dataclass(frozen=True)
class Operator:
    size: int
    dtype: torch.dtype
    device: torch.device
    times: Callable[[Tensor], Tensor]
    """Rows [b, size] times the matrix."""
    block: int
    """How many rows to multiply at once. Fewer need less arithmetic but more passes."""
    matrix: Tensor | None = None
    """The matrix itself, if it is in memory."""

    @classmethod
    def of(cls, matrix: Tensor, rank: int) -> "Operator":
        """For a search of about `rank` eigenpairs."""
        block = 16 if rank < 128 else 32
        return cls(len(matrix), matrix.dtype, matrix.device, lambda v: v @ matrix, block, matrix)


class Eigenpairs(NamedTuple):
    values: Tensor
    """[K], descending."""
    vectors: Tensor
    """[size, K]"""
    residual: float
    lowest: float
    """The lowest eigenvalue that the search met."""


def least_vectors(rank: int, size: int) -> int:
    """How many vectors of the operator's size a search must be able to hold."""
    return _DENSE_COPIES * size if _needs_dense(rank, size) else 4 * rank + 64


def ample_vectors(rank: int, block: int) -> int:
    """How many let a search take whole blocks, and seldom restart."""
    return max(_BLOCKS_IN_ROOM * block, 4 * rank + 12 * block)


def _needs_dense(rank: int, size: int) -> bool:
    return 2 * rank + 64 > size


class Eigensolver:
    """Block Lanczos with full reorthogonalisation and thick restarts; dense for small matrices.

    A second call with a larger rank carries on from the first.
    """

    def __init__(self, operator: Operator, room: int) -> None:
        self._operator = operator
        self._most_vectors = room // (operator.size * operator.dtype.itemsize)
        self._generator = torch.Generator().manual_seed(0)
        self._basis = torch.empty(0, operator.size, dtype=operator.dtype, device=operator.device)
        self._projected = self._basis.new_empty(0, 0)
        self._count = self._coupled_from = 0
        most = min(self._most_vectors, operator.size) // _BLOCKS_IN_ROOM
        self._block = max(1, min(operator.block, most))

    def top(self, rank: int, l2: float) -> Eigenpairs:
        size = self._operator.size
        dense_fits = self._most_vectors >= _DENSE_COPIES * size
        if _needs_dense(rank, size) or (dense_fits and size <= max(3 * rank, 700)):
            values, vectors = self._dense
            kept = vectors[:, -rank:].flip(1).contiguous()
            return Eigenpairs(values[-rank:].flip(0), kept, 0.0, float(values[0]))
        return self._iterate(rank, l2)

    @cached_property
    def _dense(self) -> tuple[Tensor, Tensor]:
        operator, matrix = self._operator, self._operator.matrix
        if matrix is None:
            matrix = torch.eye(operator.size, dtype=operator.dtype, device=operator.device)
            with progress_bar("Curvature", operator.size, "columns") as bar:
                for rows in spans(operator.size, max(operator.block, 512)):
                    matrix[rows] = operator.times(matrix[rows])
                    bar.update(rows.stop - rows.start)
        return torch.linalg.eigh(matrix)

    def _iterate(self, rank: int, l2: float) -> Eigenpairs:
        block = self._block
        # Beside the basis there must be room for its rotation and for a few blocks.
        affordable = self._most_vectors - 3 * rank // 2 - 4 * block
        capacity = min(5 * rank + 8 * block, affordable, self._operator.size - block)
        self._reserve(max(capacity, 3 * rank // 2 + 2 * block, self._count))
        check_at, lowest, products = min(3 * rank // 2 + block, len(self._basis) - block), 0.0, 0
        with progress_bar(f"Top {rank} eigenpairs", None, "products") as bar:
            while True:
                while self._count < check_at or not products:
                    if self._count + block > len(self._basis):
                        break
                    self._expand()
                    products += block
                    bar.update(block)
                values, mixing = self._ritz_pairs(l2)
                lowest = min(lowest, float(values[-1]))
                errors = (self._coupling @ mixing[-block:, :rank]).norm(dim=0)
                errors /= values[:rank].clamp_min(0) + l2
                residual = float(errors.max())
                if residual <= TOLERANCE or products > _MOST_PRODUCTS * (rank + block):
                    vectors = self._basis[: self._count].T @ mixing[:, :rank]
                    return Eigenpairs(values[:rank], vectors, residual, lowest)
                if self._count + block > len(self._basis):
                    self._restart(values, mixing, 3 * rank // 2)
                check_at = self._count + self._before_next_check(errors)

    def _ritz_pairs(self, l2: float) -> tuple[Tensor, Tensor]:
        """Descending. `eigh` would give every pair the rounding of the largest, which the basis
        itself keeps to its first few blocks."""
        projected = self._projected[: self._count, : self._count]
        is_coarse = torch.finfo(projected.dtype).eps * projected.norm() > TOLERANCE * l2 / 2
        values, mixing = torch.linalg.eigh(projected.double() if is_coarse else projected)
        return values.flip(0).to(projected), mixing.flip(1).to(projected)

    def _before_next_check(self, errors: Tensor) -> int:
        """How many vectors to add, given each pair's relative residual."""
        # The residual falls by about a digit for every tenth of the rank in new vectors.
        likely = max(1, int(math.log10(float(errors.max()) / TOLERANCE) * len(errors) / 10))
        if self._operator.matrix is None:
            return likely
        # Products are cheap beside a check, so allow one for each pair that has yet to converge.
        return max(likely, int((errors > TOLERANCE).sum()))

    def _reserve(self, capacity: int) -> None:
        count, basis, projected = self._count, self._basis, self._projected
        self._basis = large_zeros(capacity, basis.shape[1], basis.dtype, basis.device)
        self._projected = basis.new_zeros(capacity, capacity)
        self._basis[:count] = basis[:count]
        self._projected[:count, :count] = projected[:count, :count]
        if not count:
            self._next, self._coupling = _orthonormal(self._noise())

    def _expand(self) -> None:
        new = slice(self._count, self._count + self._block)
        self._basis[new], self._count = self._next, new.stop
        basis, product = self._basis[: new.stop], self._operator.times(self._next)
        # The product lies along the last two blocks, but for rounding that the later passes remove.
        near = slice(self._coupled_from, new.stop)
        overlap, self._coupled_from = product @ basis[near].T, new.start
        self._projected[new, near] = overlap  # the lower triangle is all that eigh reads
        rest = product - overlap @ basis[near]
        # Noise at the level of rounding gives new directions once the matrix has run out of them.
        precision = torch.finfo(product.dtype)
        level = (precision.eps * product.norm(dim=1).max()).clamp_min(precision.tiny**0.25)
        rows, self._coupling = _orthonormal(
            rest + level / math.sqrt(basis.shape[1]) * self._noise()
        )
        for _ in range(3):
            rows, triangle = _orthonormal(rows - rows @ basis.T @ basis)
            self._coupling = triangle @ self._coupling
            if torch.linalg.svdvals(triangle)[-1] > 0.9:  # little was removed, so little is left
                break
        self._next = rows

    def _restart(self, values: Tensor, mixing: Tensor, keep: int) -> None:
        self._basis[:keep], self._count = mixing[:, :keep].T @ self._basis[: self._count], keep
        self._projected.zero_().diagonal()[:keep] = values[:keep]
        self._coupled_from = 0

    def _noise(self) -> Tensor:
        shape = (self._block, self._operator.size)
        return torch.randn(shape, generator=self._generator).to(self._basis)


def _orthonormal(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal rows Q and a triangle R with `rows` = RᵀQ."""
    columns, triangle = torch.linalg.qr(rows.T)
    return columns.T, triangle
