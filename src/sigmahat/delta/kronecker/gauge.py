"""The variance of Jacobian rows: their squares in the basis, each times its weight's variance."""

from collections.abc import Callable, Sequence

from torch import Tensor

from sigmahat.core.inputs import Inputs
from sigmahat.delta.curvature import Gauge
from sigmahat.delta.derivatives import Derivatives, Pullback
from sigmahat.delta.kronecker.basis import Bases
from sigmahat.delta.kronecker.factors import factors_by_weight

_LEAST_EXAMPLES, _CPU_CHUNK_BYTES = 32, 2**26  # the diagonals are read once for each chunk


def chunks(
    derivatives: Derivatives, dense_floats: int, directions: int, room: int, inputs: Inputs
) -> tuple[int, int]:
    """How many examples and directions fit in `room`."""
    activations = derivatives.activations_for(inputs)
    per_row = activations + 4 * dense_floats * derivatives.dtype.itemsize
    at_once = max(1, min(directions, room // 4 // per_row))
    cost, cache = 2 * activations + at_once * per_row, _CPU_CHUNK_BYTES
    most = max(_LEAST_EXAMPLES, cache // cost) if derivatives.is_cpu else room
    return max(1, min(room // cost, most)), at_once


class Squares(Gauge):
    def __init__(
        self, bases: Bases, variances: Sequence[Callable[[int], Tensor]], derivatives: Derivatives
    ) -> None:
        """Each variant's `variances` go from a weight's number to Σ's diagonal for it."""
        self._bases, self._variances, self._derivatives = bases, variances, derivatives

    def chunks(self, directions: int, room: int, inputs: Inputs) -> tuple[int, int]:
        return chunks(self._derivatives, self._bases.dense_floats, directions, room, inputs)

    def deviations(self, pullback: Pullback, directions: Tensor, scales: Tensor) -> Tensor:
        # The rows of two classes differ in their sign alone.
        mirrored = len(directions) == 2 and directions.sum(0).abs().max() < 1e-12
        found = self.variances(pullback, directions[:1] if mirrored else directions)
        return found.sqrt()[:, None].expand(-1, 3, len(directions), -1)

    def variances(self, pullback: Pullback, directions: Tensor) -> Tensor:
        """[variants, R, n]"""
        totals = directions.new_zeros(len(self._variances), *directions.shape[:2])
        for number, factors in factors_by_weight(pullback, directions, self._derivatives.weights):
            rotated = factors.rotated(self._bases.each[number])
            for total, variance_of in zip(totals, self._variances, strict=True):
                total += rotated.weighted_squares(variance_of(number))
        return totals
