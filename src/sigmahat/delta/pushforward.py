"""σ for very many outputs, as the spread of weight draws pushed through the linearised network.

A Jacobian row for each output would cost the square of their number. Σ = SSᵀ, so σ² = Σⱼ (F Sⱼ)²
over the columns of S. Where those are too many, each draw adds several up with random signs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from sigmahat.core.inputs import Inputs, spans
from sigmahat.core.modes import twice_differentiable
from sigmahat.core.network import call, trainable
from sigmahat.delta.derivatives import Derivatives, differentiable
from sigmahat.delta.rows import as_row, as_weights

DRAWS = 256  # which give σ to about 4%
MOST_EXACT = 512  # weights

Moved = Callable[[list[Tensor]], Tensor]
"""From a draw to the change in a function of the outputs."""


class Draws:
    """Rows whose outer squares add up to Σ, or do so on average. They are the same each time."""

    def __init__(
        self,
        root: Callable[..., Tensor],
        derivatives: Derivatives,
        room: int,
        count: int | None = None,
    ) -> None:
        self._root, self._derivatives, size = root, derivatives, derivatives.size
        self._count = min(count, size) if count else size if size <= MOST_EXACT else DRAWS
        generator = torch.Generator().manual_seed(0)
        self._homes = torch.randperm(size, generator=generator) % self._count
        self._signs = 2.0 * torch.randint(2, (size,), generator=generator) - 1
        self._at_once = max(1, room // (32 * size))
        self._kept = list(self._made()) if self._at_once >= self._count else None

    def __iter__(self) -> Iterator[list[Tensor]]:
        """Each as a change to every weight."""
        return iter(self._kept or self._made())

    def rows(self) -> Tensor:
        """All of them [draws, P]."""
        return torch.stack(list(map(as_row, self)))

    def _made(self) -> Iterator[list[Tensor]]:
        weights = self._derivatives.weights
        for span in spans(self._count, self._at_once):
            noise = self._signs * (self._homes == torch.arange(span.start, span.stop)[:, None])
            rows = self._root(noise.to(weights[0]), transposed=True)
            for parts in zip(*as_weights(rows, weights), strict=True):
                yield [torch.empty_like(w).copy_(p) for w, p in zip(weights, parts, strict=True)]

    def examples_at_once(self, inputs: Inputs, room: int) -> int:
        return self._derivatives.chunks(1, 2 * self._derivatives.activation_bytes, room, inputs)[0]

    def moves(
        self,
        module: nn.Module,
        inputs: Inputs,
        function: Callable[[Tensor], Tensor],
        create_graph: bool = False,
    ) -> tuple[Tensor, Moved]:
        """The raw outputs, and how a `function` of them moves with one of these draws."""
        with twice_differentiable(module):
            outputs = call(module, inputs).double()
        values, weights = function(outputs), list(trainable(module).values())
        dummy = torch.zeros_like(values, requires_grad=True)
        found = torch.autograd.grad(values, weights, dummy, create_graph=True, allow_unused=True)
        return outputs, transposed(self._as_drawn(found), dummy, create_graph)

    def _as_drawn(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """In the coordinates of a draw."""
        return gradients


def transposed(gradients: Sequence[Tensor | None], dummy: Tensor, create_graph: bool) -> Moved:
    """The gradients are linear in `dummy`, so their derivative by it is the Jacobian's product."""
    used = {i: each for i, each in enumerate(gradients) if each is not None and each.requires_grad}

    def moved(change: list[Tensor]) -> Tensor:
        pairs = list(used.values()), dummy, [change[i].to(each) for i, each in used.items()]
        return torch.autograd.grad(*pairs, retain_graph=True, create_graph=create_graph)[0]

    return moved


def pushed_forward(
    derivatives: Derivatives,
    inputs: Inputs,
    function: Callable[[Tensor], Tensor],
    draws: list[Draws],
) -> tuple[Tensor, Tensor]:
    """The raw outputs [n, width], and the σ of a `function` of them for each set of `draws`."""
    module = derivatives.module
    outputs, moved = draws[0].moves(module, differentiable(inputs, module), function)
    squares = [summed_squares(map(moved, each)) for each in draws]
    return outputs.detach(), torch.stack(squares).sqrt_()


def summed_squares(values: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, map(torch.square, values))
