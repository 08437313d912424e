"""The spectrum of Σ rᵀr, by the cheapest route that fits in memory.

the P × P matrix    few weights: accumulate it in one pass
the n × n matrix    few rows: it has the same eigenvalues
stored rows         K is small beside both
streamed rows       nothing else fits: recompute them for each block product
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sigmahat.core.progress import progress_bar
from sigmahat.delta.eigensolver import Eigensolver, Operator, least_vectors
from sigmahat.delta.products import add_gram, matmul, mirror
from sigmahat.delta.row_matrix import RowMatrix
from sigmahat.delta.spectrum import Spectrum

_BAND_ROWS = 2048  # enough for a product to run at full speed


class RowSpectrum:
    def __init__(self, matrix: RowMatrix, planned_rank: int, room: int) -> None:
        self._matrix, self._rows = matrix, None
        height, width, item = matrix.height, matrix.width, matrix.dtype.itemsize
        side = min(height, width)
        spare = room // item - least_vectors(min(planned_rank, side)) * width
        self._band = max(1, min(_BAND_ROWS, height, max(spare, room // item // 8) // (3 * width)))
        spare -= self._band * width
        products = 3 * planned_rank
        gram_pays = side * height * width + 2 * side**2 * products < 4 * height * width * products
        rows_fit = height * width <= spare
        operator = Operator(width, matrix.dtype, matrix.device, self._streamed, block=256)
        held = self._band * width
        if width <= height and width**2 <= spare and (gram_pays or not rows_fit):
            operator, held = self._from_gram(operator, self._weight_gram()), width**2
        elif height < width and gram_pays and height * (width + height) <= spare:
            self._rows = self._all_rows()
            gram = self._rows.new_zeros(height, height)
            add_gram(gram, self._rows)
            operator, held = self._from_gram(operator, gram), height * (width + height)
        elif rows_fit:
            rows, held = self._all_rows(), height * width
            operator = replace(operator, times=lambda v: matmul(matmul(v, rows.T), rows), block=64)
        self._solver = Eigensolver(operator, room - held * item)

    def top(self, rank: int, l2: float) -> Spectrum:
        matrix = self._matrix
        most = min(matrix.height, matrix.width)
        values, vectors, residual, _ = self._solver.top(min(rank, most), l2)
        if self._rows is not None:
            values, vectors = self._lift(self._rows, values, vectors)
        values = values.double().cpu().clamp_min(0)
        return Spectrum(values, vectors, rank >= most, matrix.slack, matrix.trace, residual)

    @staticmethod
    def _lift(rows: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """From eigenvectors of the n × n matrix to those of the P × P one."""
        # A direction whose eigenvalue is lost in rounding belongs to the remainder.
        real = values > 4 * torch.finfo(values.dtype).eps * values[0]
        lifted = torch.nn.functional.normalize(matmul(vectors.T, rows), eps=1e-30)
        return values * real, (lifted * real[:, None]).T.contiguous()

    @staticmethod
    def _from_gram(operator: Operator, gram: Tensor) -> Operator:
        mirror(gram)
        return replace(
            operator, size=len(gram), times=lambda v: matmul(v, gram), block=64, matrix=gram
        )

    def _bands(self, label: str) -> Iterator[Tensor]:
        """The rows regrouped into tall bands, in one buffer that each band overwrites."""
        matrix, filled = self._matrix, 0
        buffer = torch.empty(self._band, matrix.width, dtype=matrix.dtype, device=matrix.device)
        with progress_bar(label, matrix.height, "rows") as bar:
            for rows in matrix.bands(self._band):
                if filled + len(rows) > self._band:
                    yield buffer[:filled]
                    filled = 0
                buffer[filled : filled + len(rows)] = rows
                filled += len(rows)
                bar.update(len(rows))
            yield buffer[:filled]

    def _weight_gram(self) -> Tensor:
        matrix = self._matrix
        gram = torch.zeros(matrix.width, matrix.width, dtype=matrix.dtype, device=matrix.device)
        for band in self._bands("Curvature"):
            add_gram(gram, band.T.contiguous())
        return gram

    def _all_rows(self) -> Tensor:
        matrix, filled = self._matrix, 0
        rows = torch.empty(matrix.height, matrix.width, dtype=matrix.dtype, device=matrix.device)
        for band in self._bands("Curvature"):
            rows[filled : filled + len(band)] = band
            filled += len(band)
        return rows

    def _streamed(self, vectors: Tensor) -> Tensor:
        product = torch.zeros_like(vectors)
        for band in self._bands("Curvature pass"):
            product += matmul(matmul(vectors, band.T), band)
        return product
