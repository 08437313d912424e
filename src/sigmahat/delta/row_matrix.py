"""Curvature matrices of the form (1/N) Σ rᵀr, where each row r is a per-example derivative.

opg       r = the gradient of an example's loss
scatter   the same, less the mean gradient: the jackknife's V
ggn       r = the derivative along each root of the loss's curvature in the outputs. A sketch keeps
          the root along the example's own gradient, and adds up the others with random signs,
          which is right on average
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from sigmahat.core.inputs import spans
from sigmahat.core.loss import BatchLoss
from sigmahat.core.progress import progress_bar
from sigmahat.delta.derivatives import Derivatives
from sigmahat.delta.problem import Problem
from sigmahat.delta.rows import Rows

LIGHT_SHARE = 5e-4
"""Of the trace. Rows that hold no more than this between them hardly turn the eigenvectors."""
_MOST_SIGNS, _LEAST_SIGN_ROWS = 2**24, 64  # past that, examples share their random signs
_REORDER_BYTES = 24 * 2**20

Directions = Callable[[BatchLoss, Tensor, Tensor], Tensor]
"""From a batch's loss, the examples' numbers and row numbers [R, n] to [R, n, width]."""


class Sample(NamedTuple):
    owners: Tensor
    columns: Tensor
    factors: Tensor


@dataclass
class Survey:
    """What one pass shows."""

    problem: Problem
    directions: Directions
    masses: Tensor
    """‖r‖²/N for every row [N, rows per example], on the CPU. Their sum is the trace."""
    mean_row: Tensor
    mean_nll: float
    kept: Rows | None
    """All rows, lightest first, for as long as there is room. It saves computing them again."""
    sample: "Sample | None" = None
    """If there is one, `masses` [drawn, 1] is of its rows alone."""

    @cached_property
    def lightest_first(self) -> Tensor:
        return self.masses.flatten().argsort(stable=True)

    @property
    def layout(self) -> list[list[int]]:
        return self.problem.derivatives.layout

    @property
    def row_floats(self) -> int:
        return sum(map(sum, self.layout))

    @property
    def kept_bytes(self) -> int:
        return _bytes_for(self.problem.derivatives, self.kept.count) if self.kept else 0

    def rows(self, chosen: Tensor, most: int) -> Iterator[Rows]:
        """The rows with the given flat numbers, over √N, at most `most` at a time."""
        if self.kept:
            for places in self.lightest_first.argsort()[chosen].sort().values.split(most):
                run = slice(int(places[0]), int(places[-1]) + 1)
                yield self.kept.take(run if places.diff().eq(1).all() else places)
            return
        problem, (owners, columns, factors) = self.problem, self._located(chosen)
        size = min(most, problem.derivatives.chunks(1, 0, problem.chunk_bytes)[0])
        for span, loss, pullback in problem.losses(size, owners):
            wanted = columns[None, span].to(loss.outputs.device)
            directions = self.directions(loss, owners[span], wanted)
            yield pullback(directions * factors[span, None].to(directions) / problem.count**0.5)

    def _located(self, numbers: Tensor) -> "Sample":
        if self.sample:
            return Sample(*(part[numbers] for part in self.sample))
        per_example = self.masses.shape[1]
        return Sample(numbers // per_example, numbers % per_example, torch.ones(len(numbers)))

    def thinned(self, most: int) -> "Survey":
        """About `most` rows, drawn in proportion to their mass and weighted up to stand for all."""
        masses = self.masses.flatten()
        if (masses > 0).sum() <= most:
            return self
        # The heaviest are certain to be drawn, and the others share the places that are left.
        levels = masses[self.lightest_first].cumsum(0)[-most:] / torch.arange(1, most + 1)
        chances = (masses / levels.min()).clamp_max(1)
        draws = torch.rand(len(masses), generator=torch.Generator().manual_seed(0))
        numbers = (draws < chances).nonzero()[:, 0]
        sample = self._located(numbers)._replace(factors=chances[numbers].rsqrt())
        weighted = (masses[numbers] / chances[numbers])[:, None]
        return replace(self, masses=weighted, kept=None, sample=sample)

    @cached_property
    def largest_eigenvalue(self) -> float:
        """A rough estimate, from a few rows drawn in proportion to their mass."""
        cumulative = self.masses.flatten().cumsum(0)
        trace, row_bytes = float(cumulative[-1]), 16 * self.row_floats
        count = max(1, min(64, self.problem.chunk_bytes // row_bytes))
        quantiles = (torch.arange(count).double() + 0.5) / count
        parts = list(self.rows(torch.searchsorted(cumulative, trace * quantiles), count))
        gram = torch.cat([torch.cat([a.kernel(b) for b in parts], 1) for a in parts]).double()
        lengths = gram.diagonal().sqrt().clamp_min(1e-150)
        return trace * float(torch.linalg.eigvalsh(gram / lengths.outer(lengths))[-1]) / count


def survey_gradients(problem: Problem, room: int, as_curvature: bool = False) -> Survey:
    """Keeps the rows if they fit in `room` bytes."""

    def gradients(loss: BatchLoss, *_: Tensor) -> Tensor:
        return (loss.gradient_as_curvature if as_curvature else loss.gradient)[None]

    return _survey(problem, gradients, 1, room)


def survey_ggn(problem: Problem, room: int) -> Survey:
    rank, rows = problem.fisher_rank, problem.ggn_rows
    if rows == rank:
        return _survey(problem, lambda loss, _, columns: loss.roots(columns), rank, room)
    shape = min(len(problem.examples), max(_LEAST_SIGN_ROWS, _MOST_SIGNS // rank)), rank
    heads = torch.randint(2, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int8)

    def sketched(loss: BatchLoss, owners: Tensor, columns: Tensor) -> Tensor:
        own, roots = loss.along_residuals[0], torch.arange(loss.rank)
        coins = heads[owners % len(heads)][:, roots % rank].to(own)
        signs = (2 * coins - 1) * (1 + roots.to(columns) % (rows - 1) == columns[..., None])
        across = signs - (signs * own).sum(2, keepdim=True) * own
        return loss.combined(own.where(columns[..., None] == 0, across))

    return _survey(problem, sketched, rows, room)


def _bytes_for(derivatives: Derivatives, rows: int) -> int:
    return rows * derivatives.row_floats * derivatives.dtype.itemsize


def _survey(problem: Problem, directions: Directions, per_example: int, room: int) -> Survey:
    derivatives, count, height = problem.derivatives, problem.count, len(problem.examples)
    size, at_once = derivatives.chunks(per_example, 0, problem.chunk_bytes)
    masses = torch.empty(height, per_example, dtype=torch.float64, device=derivatives.device)
    total, nll = masses.new_zeros(derivatives.size, 1), masses.new_zeros(())
    subtotal = torch.empty_like(total, dtype=derivatives.dtype)
    keep, kept = _bytes_for(derivatives, masses.numel()) <= room, None
    with progress_bar("Gradients", height, "examples") as bar:
        for span, loss, pullback in problem.losses(size):
            owners = torch.arange(span.start, span.stop)
            nll += loss.each.sum()
            for part in spans(per_example, at_once):
                columns = column_grid(torch.arange(part.start, part.stop), loss.outputs)
                rows = pullback(directions(loss, owners, columns) / count**0.5)
                norms = rows.squared_norms(derivatives.dtype)
                masses[span, part] = norms.T
                rows.add_combinations(subtotal.zero_(), torch.ones_like(norms)[..., None])
                total += subtotal
                if keep := keep and rows.layout == derivatives.layout:
                    # Touching the memory at once lets all threads share its page faults.
                    kept = kept or rows.blank(masses.numel(), derivatives.dtype).map(Tensor.zero_)
                    kept.grouped(per_example).put((part, span), rows)
            bar.update(len(owners))
    if not masses.isfinite().all():
        row = int((~masses.isfinite()).nonzero()[0, 0])
        raise FloatingPointError(
            f"The gradient of example {row} is NaN or infinite. Check that it is scaled like the "
            "data that the model was trained on."
        )
    mean_row, mean_nll = total[:, 0] / count**0.5, float(nll) / count
    survey = Survey(problem, directions, masses.cpu(), mean_row, mean_nll, kept if keep else None)
    if survey.kept:  # then the heavy rows and the light ones need no copies
        survey.kept.reorder(survey.lightest_first, min(problem.chunk_bytes, _REORDER_BYTES))
    return survey


def column_grid(columns: Tensor, outputs: Tensor) -> Tensor:
    """The same columns for every example: [R, n]."""
    return columns.to(outputs.device)[:, None].expand(-1, len(outputs))


class RowMatrix:
    """Some of a survey's rows. Their matrix is Σ rᵀr, less the outer square of any `mean`."""

    def __init__(
        self, survey: Survey, dtype: torch.dtype, centred: bool, chosen: Tensor | None = None
    ) -> None:
        self.survey, self.dtype, self.device = survey, dtype, survey.mean_row.device
        self.mean = survey.mean_row.to(dtype) if centred else None
        self._chosen = torch.arange(survey.masses.numel()) if chosen is None else chosen
        self.height, self.width = len(self._chosen), survey.problem.derivatives.size
        self.trace = float(survey.masses.flatten()[self._chosen].sum())
        self.trace -= centred * float(survey.mean_row.square().sum())
        self.row_floats = survey.row_floats

    @property
    def is_kept(self) -> bool:
        """Whether its bands are views of the survey's rows."""
        return bool(self.survey.kept) and self.dtype == self.survey.problem.derivatives.dtype

    def heavy_and_light(self, least_heavy: int) -> "tuple[RowMatrix, RowMatrix] | None":
        """Split the rows, if many are light. A trained classifier is sure of most examples."""
        order = self.survey.lightest_first
        light = int(
            (self.survey.masses.flatten()[order].cumsum(0) <= LIGHT_SHARE * self.trace).sum()
        )
        # Searching fewer than a third saves little, and makes a costly second search likelier.
        light = min(light, self.height - least_heavy, self.height * 2 // 3)
        # A small gradient is not a small deviation from the mean, so centred rows stay together.
        if self.mean is not None or light < self.height / 4:
            return None
        part = partial(RowMatrix, self.survey, self.dtype, False)
        return part(order[light:].sort().values), part(order[:light].sort().values)

    def split(self, first: int) -> "tuple[RowMatrix, RowMatrix | None]":
        """That many rows and any others, neither centred."""
        part = partial(RowMatrix, self.survey, self.dtype, False)
        rest = self._chosen[first:]
        return part(self._chosen[:first]), part(rest) if len(rest) else None

    def bands(self, most: int, lasting: bool = False) -> Iterator[Rows]:
        """All rows, in bands of up to `most`. Unless `lasting`, one may overwrite the last."""
        chunks = self.survey.rows(self._chosen, most)
        with progress_bar("Curvature", self.height, "rows") as bar:
            for band in chunks if self.is_kept else self._regrouped(chunks, most, lasting):
                yield band
                bar.update(band.count)

    def _regrouped(self, chunks: Iterator[Rows], most: int, lasting: bool) -> Iterator[Rows]:
        """Products run faster on more rows than the network does."""
        band, filled, left = None, 0, self.height
        for rows in chunks:
            if band and (filled + rows.count > band.count or rows.layout != band.layout):
                yield band.take(slice(filled))
                band, filled = None if lasting or rows.layout != band.layout else band, 0
            band = band or rows.blank(min(left, most - most % rows.count), self.dtype)
            band.put((slice(1), slice(filled, filled + rows.count)), rows)
            filled, left = filled + rows.count, left - rows.count
        if band:
            yield band.take(slice(filled))
