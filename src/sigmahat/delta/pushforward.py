"""σ for very many outputs, as the spread of weight draws pushed through the linearised network.

A Jacobian row for each output would cost the square of their number. Σ = SSᵀ, so σ² = Σⱼ (F Sⱼ)²
over the columns of S. Where those are too many, each draw adds several up with random signs.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce

import torch
from torch import Tensor, nn

from sigmahat.core.examples import Inputs, spans
from sigmahat.core.modes import twice_differentiable
from sigmahat.core.network import call, trainable
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.derivatives import Derivatives, differentiable
from sigmahat.delta.rows import as_weights

DRAWS = 256  # which give σ to about 4%
_MOST_EXACT = 512  # weights


class Draws:
    """Rows whose outer squares add up to Σ, or do so on average. They are the same each time."""

    def __init__(
        self, covariance: Covariance, derivatives: Derivatives, room: int, count: int | None = None
    ) -> None:
        self._covariance, self._derivatives, size = covariance, derivatives, derivatives.size
        self._count = min(count, size) if count else size if size <= _MOST_EXACT else DRAWS
        generator = torch.Generator().manual_seed(0)
        self._homes = torch.randperm(size, generator=generator) % self._count
        self._signs = 2.0 * torch.randint(2, (size,), generator=generator) - 1
        self._at_once = max(1, room // (32 * size))
        self._kept = list(self._made()) if self._at_once >= self._count else None

    def __iter__(self) -> Iterator[list[Tensor]]:
        """Each as a change to every weight."""
        return iter(self._kept or self._made())

    def _made(self) -> Iterator[list[Tensor]]:
        weights = self._derivatives.weights
        for span in spans(self._count, self._at_once):
            noise = self._signs * (self._homes == torch.arange(span.start, span.stop)[:, None])
            rows = self._covariance.root(noise.to(weights[0]), transposed=True)
            for parts in zip(*as_weights(rows, weights), strict=True):
                yield [torch.empty_like(w).copy_(p) for w, p in zip(weights, parts, strict=True)]


def pushed_forward(
    derivatives: Derivatives,
    inputs: Inputs,
    function: Callable[[Tensor], Tensor],
    draws: list[Draws],
) -> tuple[Tensor, Tensor]:
    """The raw outputs [n, width], and the σ of a `function` of them for each set of `draws`."""
    module = derivatives.module
    outputs, moved = moves(module, differentiable(inputs, module), function)
    squares = [summed_squares(map(moved, each)) for each in draws]
    return outputs.detach(), torch.stack(squares).sqrt_()


def summed_squares(values: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, map(torch.square, values))


def moves(
    module: nn.Module,
    inputs: Inputs,
    function: Callable[[Tensor], Tensor],
    create_graph: bool = False,
) -> tuple[Tensor, Callable[[list[Tensor]], Tensor]]:
    """The raw outputs, and how a `function` of them moves with a change to the weights."""
    with twice_differentiable(module):
        outputs = call(module, inputs).double()
    values, weights = function(outputs), list(trainable(module).values())
    # The gradient is linear in `dummy`, so its derivative by that is the Jacobian's product.
    dummy = torch.zeros_like(values, requires_grad=True)
    gradients = torch.autograd.grad(values, weights, dummy, create_graph=True, allow_unused=True)
    used = [i for i, each in enumerate(gradients) if each is not None and each.requires_grad]

    def moved(change: list[Tensor]) -> Tensor:
        pairs = [gradients[i] for i in used], dummy, [change[i].to(weights[i]) for i in used]
        return torch.autograd.grad(*pairs, retain_graph=True, create_graph=create_graph)[0]

    return outputs, moved
