"""Draws of weights that stay in the basis, where each is just signs times standard deviations.

Rotating a draw back would cost as much as a hundred forward passes. The layers' inputs and output
gradients are rotated instead, once for all the draws.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from sigmahat.core.inputs import Inputs, map_inputs, row_count
from sigmahat.core.modes import twice_differentiable
from sigmahat.core.network import call, trainable
from sigmahat.delta.derivatives import Derivatives
from sigmahat.delta.kronecker.basis import Bases
from sigmahat.delta.kronecker.factors import factors_of_uses
from sigmahat.delta.kronecker.gauge import chunks
from sigmahat.delta.pushforward import Draws, Moved, transposed
from sigmahat.delta.rows import in_row_order
from sigmahat.delta.tape import Tape, UnsupportedError

_OFFSETS = 2**20


class DrawsInBasis(Draws):
    def __init__(
        self,
        bases: Bases,
        variance_of: Callable[[int], Tensor],
        derivatives: Derivatives,
        count: int,
    ) -> None:
        (self._bases, self._dense_floats), self._derivatives = bases, derivatives
        self._stds = [(variance_of(n) / count).sqrt_() for n in range(len(bases.each))]
        # Windows on one run of signs are uncorrelated, which is all that a variance needs.
        generator, longest = torch.Generator().manual_seed(0), max(map(torch.numel, self._stds))
        signs = torch.randint(2, (longest + _OFFSETS,), generator=generator, dtype=torch.int8)
        self._signs = (2 * signs - 1).to(self._stds[0])
        self._offsets = torch.randint(_OFFSETS, (count, len(self._stds)), generator=generator)

    def __iter__(self) -> Iterator[list[Tensor]]:
        for offsets in self._offsets.tolist():
            pairs = zip(offsets, self._stds, strict=True)
            yield [self._signs[at : at + std.numel()].view_as(std) * std for at, std in pairs]

    def rows(self) -> Tensor:
        by_weight = zip(self._bases, zip(*self, strict=True), strict=True)
        return torch.cat([basis.to_rows(torch.stack(each, 1)) for basis, each in by_weight], dim=1)

    def examples_at_once(self, inputs: Inputs, room: int) -> int:
        return chunks(self._derivatives, self._dense_floats, 1, room // 2, inputs)[0]

    def moves(
        self,
        module: nn.Module,
        inputs: Inputs,
        function: Callable[[Tensor], Tensor],
        create_graph: bool = False,
    ) -> tuple[Tensor, Moved]:
        # The tape's factors carry no derivative by the inputs.
        if self._derivatives.path == "taped" and not create_graph:
            with suppress(UnsupportedError):  # a branch that the probe did not take
                return self._on_tape(module, map_inputs(torch.clone, inputs), function)
        return super().moves(module, inputs, function, create_graph)

    def _as_drawn(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        rows = (g if g is None else in_row_order(g).reshape(1, -1) for g in gradients)
        pairs = zip(self._bases, rows, strict=True)
        return [r if r is None else basis.to_basis(r.to(self._signs))[:, 0] for basis, r in pairs]

    def _on_tape(
        self, module: nn.Module, inputs: Inputs, function: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Moved]:
        weights = list(trainable(module).values())
        with twice_differentiable(module), Tape(weights, row_count(inputs)) as tape:
            outputs = call(module, inputs).double()
        dummy = torch.zeros_like(values := function(outputs), requires_grad=True)
        found: list[Tensor | None] = [None] * len(weights)
        for number, factors in factors_of_uses(tape.uses(values, [dummy], again=True), weights):
            found[number] = total = torch.zeros_like(self._stds[number])
            factors.rotated(self._bases[number]).add_sum(total, slice(0, len(outputs)))
        return outputs, transposed(found, dummy, create_graph=False)
