"""The basis of one weight: the Kronecker product of a basis for each of its axes.

A weight is seen as [groups, kernel positions, inputs, outputs]. Groups have their own bases for
inputs and outputs, and share the one for the kernel. A bias has outputs alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sigmahat.delta.kronecker.axes import Axis

AXES = ("kernel", "inputs", "outputs")


class Shape(NamedTuple):
    groups: int
    kernel: int
    inputs: int
    outputs: int
    """Those of one group."""

    @classmethod
    def of(cls, weight: Tensor, groups: int = 1) -> "Shape":
        outputs, inputs = (*weight.shape, 1, 1)[:2]
        return cls(groups, weight.shape[2:].numel(), inputs, outputs // groups)

    @property
    def matrices(self) -> tuple[int, int, int]:
        """The shape in which diagonals are kept."""
        return self.groups, self.kernel * self.inputs, self.outputs

    def from_rows(self, rows: Tensor) -> Tensor:
        """[m, size] as [groups, m, kernel, inputs, outputs]."""
        return rows.reshape(-1, self.kernel, self.inputs, self.groups, self.outputs).movedim(3, 0)


def along(name: str, values: Tensor) -> Tensor:
    """`values` [groups, m, kernel, inputs, outputs] as [groups, rows, this axis]."""
    moved = values.movedim(AXES.index(name) - 3, -1)
    return moved.reshape(1 if name == "kernel" else len(moved), -1, moved.shape[-1])


@dataclass(frozen=True, eq=False)
class Basis:
    shape: Shape
    axes: Mapping[str, Axis]
    """One that is missing keeps its own units, as an embedding's tokens do."""

    def cost(self, *names: str) -> int:
        return sum(self.axes[name].cost for name in names if name in self.axes)

    def turned(self, name: str, values: Tensor, back: bool = False) -> Tensor:
        """`values` [groups, m, kernel, inputs, outputs], rotated along one axis."""
        if name not in self.axes:
            return values
        axis, place = self.axes[name], AXES.index(name) - 3
        if name == "kernel" and axis.is_whole:  # from the left, which needs no copy
            matrix = axis.vectors[0] if back else axis.vectors[0].T
            stacked = values.flatten(3).flatten(0, 1)
            return matrix.expand(len(stacked), -1, -1).bmm(stacked).view(values.shape)
        rotated = axis.rotated(along(name, values), back)
        return rotated.view(values.movedim(place, -1).shape).movedim(-1, place)

    def rotated(self, values: Tensor, back: bool = False) -> Tensor:
        for name in AXES:
            values = self.turned(name, values, back)
        return values

    def to_basis(self, rows: Tensor) -> Tensor:
        """From rows [m, size] to their coordinates [groups, m, kernel · inputs, outputs]."""
        return self.rotated(self.shape.from_rows(rows)).flatten(2, 3)

    def to_rows(self, coordinates: Tensor) -> Tensor:
        values = self.rotated(coordinates.unflatten(2, (self.shape.kernel, -1)), back=True)
        return values.movedim(0, 3).flatten(1)


class Bases(NamedTuple):
    each: Sequence[Basis]
    """For each weight."""
    dense_floats: int
    """The most of one row that is ever multiplied out at once."""
