"""The two passes over training rows: one finds each weight's basis, and one the diagonals there."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sigmahat.core.inputs import spans
from sigmahat.core.loss import BatchLoss
from sigmahat.core.progress import progress_bar
from sigmahat.delta.kronecker.axes import Moments
from sigmahat.delta.kronecker.basis import Bases, Basis, Shape
from sigmahat.delta.kronecker.factors import Factors, Plain, factors_by_weight
from sigmahat.delta.kronecker.gauge import chunks
from sigmahat.delta.problem import Problem


class Sample(NamedTuple):
    rows: Tensor
    shares: Tensor
    """How many rows each stands for."""


class Passes:
    def __init__(self, problem: Problem, matrices: Sequence[str], sketched: bool) -> None:
        """The basis is that of the first matrix. A `sketched` GGN has one row for each example:
        the sum of its roots with random signs, which is right on average."""
        self.problem, self.matrices, self.sketched = problem, matrices, sketched
        self.generator = torch.Generator().manual_seed(0)

    def bases(self, sample: Sample) -> Bases:
        weights, dense = self.problem.derivatives.weights, self._dense_floats()
        shapes: dict[int, Shape] = {}
        moments: list[dict[str, Moments]] = [{} for _ in weights]
        for _, _, number, factors in self._factors(sample, self.matrices[:1], dense, "Bases"):
            if shapes.setdefault(number, factors.shape) != factors.shape:  # in another branch
                factors = Plain(shapes[number], factors.dense())
            for name, values in factors.samples().items():
                if name not in moments[number]:
                    groups, _, width = values.shape
                    others = weights[number].numel() // (groups * width)
                    moments[number][name] = Moments(groups, width, others, values)
                moments[number][name].add(values)
        each = [
            Basis(shapes.get(n, Shape.of(weight)), {k: v.axis() for k, v in moments[n].items()})
            for n, weight in enumerate(weights)
        ]
        return Bases(each, dense)

    def add_diagonals(self, totals: dict[str, list[Tensor]], bases: Bases, sample: Sample) -> None:
        """The rows of a group must come together."""
        groups = self.problem.examples.groups
        sums = _GroupSums(totals["scatter"]) if "scatter" in totals and groups is not None else None
        found = self._factors(sample, self.matrices, bases.dense_floats, "Curvature")
        for rows, name, number, factors in found:
            rotated = factors.rotated(bases.each[number])
            if sums and groups is not None and name == "scatter":
                for group, run in _runs(groups.cpu()[rows]):
                    rotated.add_sum(sums.of(number, group), run)
            else:
                rotated.add_squares(totals[name][number])
        if sums:
            sums.finish()
        for diagonal in (each for some in totals.values() for each in some):
            diagonal.clamp_min_(0)  # pairs of positions can cancel to below zero

    def signs(self, loss: BatchLoss) -> Tensor:
        heads = torch.randint(2, (len(loss.outputs), loss.rank), generator=self.generator)
        return (2 * heads - 1).to(loss.outputs)

    def _factors(
        self, sample: Sample, matrices: Sequence[str], dense_floats: int, label: str
    ) -> Iterator[tuple[Tensor, str, int, Factors]]:
        """For each chunk's rows, matrix and weight."""
        problem, derivatives = self.problem, self.problem.derivatives
        roots, room = 1 if self.sketched else problem.fisher_rank, problem.chunk_bytes
        size, at_once = chunks(derivatives, dense_floats, roots, room, derivatives.probe)
        with progress_bar(label, len(sample.rows), "examples") as bar:
            for span, loss, pullback in problem.losses(size, sample.rows):
                scales = (sample.shares[span, None] / problem.count).sqrt().to(loss.outputs)
                for name in matrices:
                    for directions in self._directions(name, loss, at_once):
                        each = factors_by_weight(pullback, directions * scales, derivatives.weights)
                        yield from ((sample.rows[span], name, *pair) for pair in each)
                bar.update(len(scales))

    def _directions(self, matrix: str, loss: BatchLoss, at_once: int) -> Iterator[Tensor]:
        if matrix != "ggn":
            yield (loss.gradient_as_curvature if matrix == "opg" else loss.gradient)[None]
        elif self.sketched:
            yield loss.combined(self.signs(loss))[None]
        else:
            for span in spans(loss.rank, at_once):
                numbers = torch.arange(span.start, span.stop, device=loss.outputs.device)
                yield loss.roots(numbers[:, None].expand(-1, len(loss.outputs)))

    def _dense_floats(self) -> int:
        derivatives = self.problem.derivatives
        outputs, pullback = derivatives.at(derivatives.probe)
        if pullback.uses is None:
            return derivatives.size
        found = factors_by_weight(pullback, outputs[None], derivatives.weights)
        return max((f.values.shape[2] for _, f in found if isinstance(f, Plain)), default=0)


class _GroupSums:
    """Each weight's gradient, summed over the group at hand and then squared into `totals`."""

    def __init__(self, totals: Sequence[Tensor]) -> None:
        self._totals, self._sums = totals, list(map(torch.zeros_like, totals))
        self._groups: list[int | None] = [None] * len(totals)

    def of(self, number: int, group: int | None) -> Tensor:
        own = self._sums[number]
        if group != self._groups[number]:
            self._totals[number].addcmul_(own, own)
            self._groups[number] = group
            own.zero_()
        return own

    def finish(self) -> None:
        for number in range(len(self._sums)):
            self.of(number, None)


def _runs(groups: Tensor) -> Iterator[tuple[int, slice]]:
    numbers, lengths = groups.unique_consecutive(return_counts=True)
    ends = lengths.cumsum(0)
    return zip(numbers.tolist(), map(slice, (ends - lengths).tolist(), ends.tolist()), strict=True)
