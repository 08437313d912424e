"""Products with Σ rᵀr, a band of rows at a time, within a fixed amount of scratch memory."""

from collections.abc import Iterator
from itertools import chain

from torch import Tensor

from sigmahat.delta.products import large_zeros
from sigmahat.delta.row_matrix import RowMatrix
from sigmahat.delta.rows import Rows

_BAND_ROWS = 512  # enough for a product to run at full speed, and few enough for the cache


class BandProducts:
    def __init__(self, matrix: RowMatrix, scratch_bytes: int) -> None:
        self._matrix, self._floats = matrix, scratch_bytes // matrix.dtype.itemsize
        self.stored: list[Rows] = []
        self._unstored: RowMatrix | None = matrix

    def _rows_for(self, floats_per_row: int, bands: int = 1) -> int:
        return max(1, min(bands * _BAND_ROWS, self._floats // floats_per_row))

    def _band_rows(self, vectors: int) -> int:
        """With room for their products with that many vectors."""
        return self._rows_for(2 * self._matrix.row_floats + 3 * vectors)

    def store(self, rows: int, vectors: int) -> None:
        """Hold the first `rows` rows, so that no product has to compute them again."""
        first, self._unstored = self._matrix.split(rows)
        self.stored = list(first.bands(self._band_rows(vectors), lasting=True))

    def dense_bands(self) -> Iterator[Tensor]:
        """Multiplied out [n, P], and taller, for a Gram matrix."""
        bands = self._matrix.bands(self._rows_for(4 * self._matrix.width, 4))
        return (band.dense()[0] for band in bands)

    def times(self, vectors: Tensor) -> Tensor:
        """The matrix times `vectors` [P, b], in their precision."""
        product = large_zeros(len(vectors), vectors.shape[1], vectors.dtype, vectors.device)
        fresh = self._unstored.bands(self._band_rows(vectors.shape[1])) if self._unstored else ()
        for band in chain(self.stored, fresh):
            rows = band.to(vectors.dtype)
            rows.add_combinations(product, rows.times(vectors))
        if self._matrix.mean is None:
            return product
        mean = self._matrix.survey.mean_row.to(vectors)
        return product.addr_(mean, mean @ vectors, alpha=-1)
