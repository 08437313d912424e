"""The derivatives of a user's function by the predicted means."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sigmahat.core.inputs import spans
from sigmahat.core.variation import Function

_NOT_SMOOTH = (
    "The Delta method needs the function's derivative. Write it in torch's operations, without "
    "item(), numpy(), argmax or comparisons. A bootstrap or a deep ensemble takes any function."
)


class Slopes:
    def __init__(self, function: Function, means: Sequence[Tensor]) -> None:
        self.means = [each.clone().requires_grad_() for each in means]
        self.gains: Sequence[Tensor | float] = [1.0] * len(means)
        """What the derivatives by each set of means are multiplied by."""
        try:
            self._values = function(*self.means)
        except RuntimeError as error:  # it has just worked on means that need no gradient
            raise ValueError(_NOT_SMOOTH) from error
        if not self._values.requires_grad:
            raise ValueError(_NOT_SMOOTH)
        self.shape = self._values.shape
        generator = torch.Generator().manual_seed(0)  # so that no derivatives cancel in a sum
        self._random = 1 + torch.rand(self.shape, generator=generator, dtype=torch.float64)

    def _of_sum(self, weights: Tensor) -> list[Tensor]:
        found = torch.autograd.grad(
            self._values, self.means, weights, retain_graph=True, materialize_grads=True
        )
        return [slope * gain for slope, gain in zip(found, self.gains, strict=True)]

    def used_columns(self) -> list[Tensor | None]:
        """Of each set of means. None stands for all."""
        used = (each.any(0).nonzero() for each in self._of_sum(self._random))
        return [each[:, 0] if len(each) and each.shape[1] == 1 else None for each in used]

    def of_values(self, at_once: int) -> Iterator[list[Tensor]]:
        """For some values at a time, and for each set of means: [values, n, …]."""
        numbers = torch.arange(self.shape.numel())
        for span in spans(len(numbers), at_once):
            each = (self._of_sum((numbers == n).view(self.shape).double()) for n in numbers[span])
            yield list(map(torch.stack, zip(*each, strict=True)))

    def go_by_row(self) -> bool:
        """Whether row i of the values depends on row i of the means alone, as paired differences
        do. Two rows' numbers differ in some bit, so a test for each bit finds any other link."""
        if not self.shape or any(len(each) != self.shape[0] for each in self.means):
            return False
        rows = torch.arange(self.shape[0])
        for bit in range((len(rows) - 1).bit_length()):
            for silenced in (rows >> bit & 1 == side for side in (0, 1)):
                weights = self._random.index_put([silenced], self._random.new_zeros(()))
                if any(each[silenced].any() for each in self._of_sum(weights)):
                    return False
        return True

    def by_row(self) -> Iterator[list[Tensor]]:
        """If they `go_by_row`: for each column of the values, every row's own derivatives."""
        for column in torch.arange(self.shape[1:].numel()):
            is_chosen = torch.arange(self.shape[1:].numel()).view(self.shape[1:]) == column
            yield self._of_sum(is_chosen.double().expand(self.shape))
