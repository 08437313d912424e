"""A forward pass over all the training rows, and samples of those that carry the curvature."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sigmahat.core.loss import BatchLoss
from sigmahat.core.network import outputs_for
from sigmahat.core.progress import progress_bar
from sigmahat.delta.held_out import TRAINING_ROWS, error_table
from sigmahat.delta.kronecker.gauge import chunks
from sigmahat.delta.kronecker.measuring import Sample
from sigmahat.delta.problem import Problem

_EVEN_SHARE = 0.2  # of the chances, since a row's mass at the outputs is only a guide


@dataclass(frozen=True)
class Survey:
    mean_nll: float
    masses: Tensor
    """[N, 2]: the traces, by the outputs, of each row's gradient squared and of its curvature."""
    errors: Tensor
    """The `error_table` of rows from all over the data."""

    @classmethod
    def of(cls, problem: Problem, signs: Callable[[BatchLoss], Tensor]) -> "Survey":
        derivatives, examples = problem.derivatives, problem.examples
        size = chunks(derivatives, 0, 1, problem.chunk_bytes, derivatives.probe)[0]
        nll, masses, errors, step = 0.0, [], [], 1 + len(examples) // TRAINING_ROWS
        with progress_bar("Losses", len(examples), "examples") as bar:
            for _, batch in examples.batches(size):
                outputs = outputs_for(derivatives.module, batch.inputs, size).double()
                loss = BatchLoss(problem.likelihood, outputs, batch)
                nll += float(loss.each.sum())
                both = torch.stack([loss.gradient, loss.combined(signs(loss))], dim=1)
                masses.append(both.square().sum(2))
                errors.append(error_table(loss)[::step])
                bar.update(len(batch))
        survey = cls(nll / problem.count, torch.cat(masses), torch.cat(errors))
        if not survey.masses.isfinite().all():
            raise FloatingPointError(
                f"The gradient of example {int((~survey.masses.isfinite()).nonzero()[0, 0])} is "
                "NaN or infinite. Check that it is scaled like the data that the model was "
                "trained on."
            )
        return survey

    @property
    def scatter_per_curvature(self) -> float:
        scatter, curvature = self.masses.sum(0).tolist()
        return scatter / curvature if curvature else 0.0


class Sampler:
    """Draws rows, or whole groups, in proportion to their mass, and weights them up."""

    def __init__(self, survey: Survey, groups: Tensor | None, generator: torch.Generator) -> None:
        masses, self._generator = survey.masses.sum(1), generator
        self._units = torch.arange(len(masses))
        if groups is not None:
            self._units = groups.cpu().unique(return_inverse=True)[1]
        self._order = self._units.argsort(stable=True)
        masses = torch.bincount(self._units, masses).clamp_min(1e-300)
        self.count = len(masses)
        self._chances = (1 - _EVEN_SHARE) * masses / masses.sum() + _EVEN_SHARE / self.count

    def all(self) -> Sample:
        return Sample(self._order, torch.ones(len(self._order), dtype=torch.float64))

    def drawn(self, count: int, of: int) -> Sample:
        """`count` draws, which are to be added to others that make up `of` in all."""
        times = torch.bincount(
            evenly_drawn(self._chances, count, self._generator), None, self.count
        )
        shares = (times / (of * self._chances))[self._units[self._order]]
        return Sample(self._order[shares > 0], shares[shares > 0])


def evenly_drawn(chances: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Systematic sampling, which repeats a number only if its chance is above 1/count."""
    order = torch.randperm(len(chances), generator=generator)
    cumulative = chances[order].cumsum(0)
    points = (torch.arange(count).double() + torch.rand((), generator=generator)) / count
    places = torch.searchsorted(cumulative, points * cumulative[-1], right=True)
    return order[places.clamp_max(len(order) - 1)].sort().values
