"""Products with Σ rᵀr, a band of rows at a time, within a fixed amount of scratch memory."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from sigmahat.delta.products import large_zeros
from sigmahat.delta.row_matrix import RowMatrix
from sigmahat.delta.rows import Rows

_BAND_ROWS = 512  # enough for a product to run at full speed, and few enough for the cache


class BandProducts:
    def __init__(self, matrix: RowMatrix, scratch_bytes: int) -> None:
        self._matrix, self._floats = matrix, scratch_bytes // matrix.dtype.itemsize

    def _rows_for(self, floats_per_row: int, bands: int = 1) -> int:
        return max(1, min(bands * _BAND_ROWS, self._floats // floats_per_row))

    def bands(self, vectors: int, lasting: bool = False) -> Iterator[Rows]:
        """With room for their products with that many vectors."""
        most = self._rows_for(2 * self._matrix.row_floats + 3 * vectors)
        return self._matrix.bands(most, lasting)

    def dense_bands(self) -> Iterator[Tensor]:
        """Multiplied out [n, P], and taller, for a Gram matrix."""
        bands = self._matrix.bands(self._rows_for(4 * self._matrix.width, 4))
        return (band.dense()[0] for band in bands)

    def times(self, vectors: Tensor, stored: Sequence[Rows] = ()) -> Tensor:
        """The matrix times `vectors` [P, b], from stored bands or else from new ones."""
        product = large_zeros(len(vectors), vectors.shape[1], vectors.dtype, vectors.device)
        for band in stored or self.bands(vectors.shape[1]):
            band.add_combinations(product, band.times(vectors))
        mean = self._matrix.mean
        return product if mean is None else product.addr_(mean, mean @ vectors, alpha=-1)
