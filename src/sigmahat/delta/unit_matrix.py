"""A P × P curvature matrix of dense layers, built one unit at a time.

An example's derivative by the weights of a unit is the layer's input x times a number. So that
unit's rows of the matrix are Σ xᵀs, where s is how the example's whole gradient changes with the
unit's value. That is one product for each example, however many outputs the model has.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from sigmahat.core.inputs import spans
from sigmahat.delta.products import large_zeros

EXAMPLES_AT_ONCE = 512  # enough for a product to run at full speed
_FILLING = 16  # what writing one entry of s costs, in multiply-adds


class Layer(NamedTuple):
    inputs: int
    """With one for a bias."""
    units: int
    start: int
    """Where its weights begin in a row."""


def dense_layers(layout: Sequence[Sequence[int]]) -> list[Layer] | None:
    """From a layout of rows, if all its blocks are outer products."""
    if any(len(block) != 2 for block in layout):
        return None
    starts = accumulate((inputs * units for inputs, units in layout), initial=0)
    return [Layer(i, o, start) for (i, o), start in zip(layout, starts, strict=False)]


def work_per_example(layers: Sequence[Layer]) -> float:
    """In multiply-adds."""
    size = sum(layer.inputs * layer.units for layer in layers)
    return size * (size + _FILLING * sum(layer.units for layer in layers)) / 2


class UnitMatrix:
    """Until `finished`, it holds the upper triangle, with each unit's weights side by side."""

    def __init__(self, layers: Sequence[Layer], dtype: torch.dtype, device: torch.device) -> None:
        self._layers = layers
        self._starts = [*accumulate((each.inputs * each.units for each in layers), initial=0)]
        self._matrix = large_zeros(self._starts[-1], self._starts[-1], dtype, device)

    def units(self) -> Iterator[tuple[int, int]]:
        """The number of each one's layer, and its number there."""
        return ((a, unit) for a, layer in enumerate(self._layers) for unit in range(layer.units))

    def add(
        self,
        layer: int,
        unit: int,
        inputs: Sequence[Tensor],
        curvatures: Sequence[Tensor],
        shifts: Sequence[tuple[Tensor, Tensor] | None] = (),
    ) -> None:
        """Add some examples to one unit's rows. Each sequence runs from its layer to the last.

        `inputs` are [I, n]. `curvatures` [O, n] are the second derivatives by this unit and each
        other. Where the unit moves a later layer's input, `shifts` hold that layer's output
        gradient [O, n] and the movement [I, n].
        """
        rows = self._rows(layer, unit)
        for step, (x, curvature) in enumerate(zip(inputs, curvatures, strict=True)):
            first = 0 if step else unit
            change = curvature[first:, None] * x
            if shifts and (shift := shifts[step]):
                change.addcmul_(shift[0][first:, None], shift[1])
            columns = slice(self._rows(layer + step, first).start, self._starts[layer + step + 1])
            self._matrix[rows, columns].addmm_(inputs[0], change.flatten(0, 1).T)

    def finished(self) -> Tensor:
        """The whole matrix, in the order of a row's coordinates."""
        matrix = self._matrix
        for rows in (self._rows(*unit) for unit in self.units()):
            matrix[rows.stop :, rows] = matrix[rows, rows.stop :].T
        order = torch.empty(len(matrix), dtype=torch.int64, device=matrix.device)
        for (inputs, units, start), own in zip(self._layers, self._starts, strict=False):
            places = torch.arange(own, own + inputs * units).view(units, inputs)
            order[start : start + inputs * units] = places.T.flatten()
        for band in spans(len(matrix), 256):  # in bands, to need no second matrix
            matrix[band] = matrix[band].gather(1, order.expand(band.stop - band.start, -1))
        for band in spans(len(matrix), 256):
            matrix[:, band] = matrix[:, band].index_select(0, order)
        return matrix

    def _rows(self, layer: int, unit: int) -> slice:
        start = self._starts[layer] + unit * self._layers[layer].inputs
        return slice(start, start + self._layers[layer].inputs)
