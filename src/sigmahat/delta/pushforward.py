"""σ for very many outputs, as the spread of weight draws pushed through the linearised network.

A Jacobian row for each output would cost the square of their number. Σ = SSᵀ, so σ² = Σⱼ (F Sⱼ)²
over the columns of S. Where those are too many, each draw adds several up with random signs.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sigmahat.core.examples import Inputs, spans
from sigmahat.core.modes import differentiable_rnns
from sigmahat.core.network import call
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.derivatives import Derivatives, differentiable
from sigmahat.delta.rows import as_weights

DRAWS = 256  # which give σ to about 4%
_MOST_EXACT = 512  # weights


class Draws:
    """Rows whose outer squares add up to Σ, or do so on average. They are the same each time."""

    def __init__(self, covariance: Covariance, derivatives: Derivatives, room: int) -> None:
        self._covariance, self._derivatives, size = covariance, derivatives, derivatives.size
        self._count = size if size <= _MOST_EXACT else DRAWS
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
    module, weights = derivatives.module, derivatives.weights
    with sdpa_kernel(SDPBackend.MATH), differentiable_rnns(module):  # for second derivatives
        outputs = call(module, differentiable(inputs, module)).double()
    values = function(outputs)
    # The gradient is linear in `dummy`, so its derivative by that is the Jacobian's product.
    dummy = torch.zeros_like(values, requires_grad=True)
    gradients = torch.autograd.grad(values, weights, dummy, create_graph=True, allow_unused=True)
    used = [i for i, each in enumerate(gradients) if each is not None and each.requires_grad]
    squares = values.new_zeros(len(draws), *values.shape)
    for total, each in zip(squares, draws, strict=True):
        for change in each:
            pairs = [gradients[i] for i in used], dummy, [change[i] for i in used]
            moved = torch.autograd.grad(*pairs, retain_graph=True)[0]
            total.addcmul_(moved, moved)
    return outputs.detach(), squares.sqrt_()
