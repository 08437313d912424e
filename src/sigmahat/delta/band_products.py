"""Products with Σ rᵀr, a band of rows at a time, within a fixed amount of scratch memory."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from sigmahat.delta.products import large_zeros
from sigmahat.delta.row_matrix import RowMatrix
from sigmahat.delta.rows import Rows

_BAND_ROWS = 512  # enough for a product to run at full speed, and few enough for the cache
_FEWEST_VECTORS = 64


class BandProducts:
    def __init__(self, matrix: RowMatrix, scratch_bytes: int) -> None:
        self._matrix, self._floats = matrix, scratch_bytes // matrix.dtype.itemsize
        # A product with a dense layer's rows passes through [rows, its outputs, vectors].
        widest = max(widths[-1] if len(widths) > 1 else 1 for widths in matrix.layout)
        self._band = self._rows_for(2 * sum(map(sum, matrix.layout)) + widest * _FEWEST_VECTORS)
        self.vectors_at_once = max(_FEWEST_VECTORS, self._floats // (2 * self._band * widest))

    def _rows_for(self, floats_per_row: int, bands: int = 1) -> int:
        return max(1, min(bands * _BAND_ROWS, self._floats // floats_per_row))

    def bands(self, dense: bool = False) -> Iterator[Rows]:
        """`dense` bands leave room to be multiplied out, and are taller for a Gram matrix."""
        return self._matrix.bands(
            self._rows_for(4 * self._matrix.width, 4) if dense else self._band
        )

    def times(self, vectors: Tensor, stored: Sequence[Rows] = ()) -> Tensor:
        """`vectors` [b, P] times the matrix, from stored bands or else from new ones."""
        product = large_zeros(len(vectors), vectors.shape[1], vectors.dtype, vectors.device)
        groups = [part.T.contiguous() for part in vectors.split(self.vectors_at_once)]
        for band in stored or self.bands():
            for columns, total in zip(groups, product.split(self.vectors_at_once), strict=True):
                band.add_combinations(total, band.times(columns))
        mean = self._matrix.mean
        return product if mean is None else product.addr_(vectors @ mean, mean, alpha=-1)
