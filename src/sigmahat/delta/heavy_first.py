"""Find the eigenvectors from the heavy rows alone, then correct them in one pass over the rest.

The pass shows how far the result is from the eigenpairs of the whole matrix. If that is too far,
the search starts again on all rows.
"""

import math

import torch

from sigmahat.core.inputs import spans
from sigmahat.delta.band_products import BandProducts
from sigmahat.delta.budget import MatrixBudget
from sigmahat.delta.eigensolver import TOLERANCE
from sigmahat.delta.row_matrix import RowMatrix
from sigmahat.delta.row_spectrum import RowSpectrum, goes_by_units
from sigmahat.delta.spectrum import Spectrum

_WORTH_SPLITTING = 10**11  # multiply-adds in the whole Gram matrix


class HeavyFirst:
    def __init__(self, matrix: RowMatrix, planned_rank: int, budget: MatrixBudget) -> None:
        self._matrix, self._budget = matrix, budget
        work = matrix.height * matrix.width * min(matrix.height, matrix.width)
        splits = work > _WORTH_SPLITTING and not goes_by_units(matrix, planned_rank, budget)
        parts = matrix.heavy_and_light(4 * planned_rank) if splits else None
        self._heavy = parts[0] if parts else matrix
        self._light: RowMatrix | None = parts[1] if parts else None
        self._solver = RowSpectrum(self._heavy, planned_rank, budget)

    def _start_again(self, rank: int) -> None:
        del self._solver  # its memory is needed
        self._solver = RowSpectrum(self._heavy, rank, self._budget)

    def draft(self, rank: int, l2: float) -> Spectrum:
        """Close enough to choose K by."""
        if not self._solver.has_room_for(rank):
            self._start_again(rank)
        return self._solver.top(rank, l2)

    def rounding(self, draft: Spectrum, l2: float, allowed: float) -> float:
        """The most that is likely, unless that is too much and a measurement shows it is not."""
        likely = draft.rounding(l2)
        if likely <= allowed or draft.complete:  # no residual shows what was taken for zero
            return likely
        measured = self._solver.measured_rounding(draft, l2)
        return measured if measured <= allowed else likely

    def finish(self, draft: Spectrum, rank: int, l2: float) -> Spectrum:
        if self._light is None:
            return draft
        if not draft.complete and (corrected := self._corrected(draft, self._light, l2)):
            return corrected
        self._heavy, self._light = self._matrix, None
        self._start_again(rank)
        return self.draft(rank, l2)

    def _corrected(self, draft: Spectrum, light: RowMatrix, l2: float) -> Spectrum | None:
        """Rayleigh–Ritz for the whole matrix in the draft's span. Rotates its vectors in place."""
        vectors = draft.vectors
        outside = BandProducts(light, self._budget.for_bands).times(vectors)
        inside = (outside.T @ vectors).double().cpu()
        values, rotation = torch.linalg.eigh(inside + draft.values.diag())
        values, rotation = values.flip(0).clamp_min(0), rotation.flip(1).to(vectors)
        squares = vectors.new_zeros(len(values))
        for part in spans(len(vectors), 4096):
            error = outside[part] - vectors[part] @ inside.to(vectors)
            squares += (error @ rotation).square().sum(0)
            vectors[part] = vectors[part] @ rotation
        residual = float((squares.sqrt().cpu() / (values + l2)).max())
        spill = max(0.0, light.trace - float(inside.trace()))
        if residual > TOLERANCE or spill > values[-1] / 2 + l2 / 20:
            return None
        residual = math.hypot(residual, draft.residual)
        return Spectrum(values, vectors, False, self._matrix.trace, residual, spill=spill)
