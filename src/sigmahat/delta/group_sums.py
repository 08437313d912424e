"""Gradients summed over each group of rows: the pull of what the bootstrap resamples as one."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sigmahat.core.loss import BatchLoss
from sigmahat.delta.problem import Problem
from sigmahat.delta.row_matrix import Survey
from sigmahat.delta.rows import Dense, Rows


def all_groups(problem: Problem) -> Tensor:
    assert problem.examples.groups is not None
    return problem.examples.groups.unique().cpu()


def group_sums(
    problem: Problem, chosen: Tensor, most: int, terms: Callable[[BatchLoss], Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For up to `most` of the chosen groups at a time, the sums of their examples' gradients
    [1, groups, P] and of their `terms` [groups, ...]. Augmented examples have a second sum of
    gradients, with every other draw negated, which leaves just what is chance in the first."""
    derivatives, data, room = problem.derivatives, problem.examples, problem.chunk_bytes
    assert data.groups is not None
    dense_bytes, groups = 4 * derivatives.size * derivatives.dtype.itemsize, data.groups.cpu()
    size = derivatives.chunks(1, dense_bytes, room // 2)[0]
    for some in chosen.split(max(1, min(most, room // 2 // dense_bytes))):
        distinct, asked = some.unique(return_inverse=True)
        rows = torch.isin(groups, distinct).nonzero()[:, 0]
        homes = torch.searchsorted(distinct, groups[rows]).to(derivatives.device)
        signs = 1 - 2 * (rows * data.draws // len(data) % 2).to(derivatives.device)
        sums: list[Tensor] = []
        for span, loss, pullback in problem.losses(size, rows):
            own = pullback(loss.gradient[None]).dense()[0]
            parts = [terms(loss), own, *([own * signs[span, None]] if data.draws > 1 else [])]
            sums = sums or [part.new_zeros(len(distinct), *part.shape[1:]) for part in parts]
            for total, part in zip(sums, parts, strict=True):
                total.index_add_(0, homes[span], part)
        yield torch.stack(sums[1:])[:, asked], sums[0][asked]


class GroupSurvey(Survey):
    """Its rows are the groups' gradients, each less its examples' share of the mean gradient."""

    @classmethod
    def of(cls, gradients: Survey) -> "GroupSurvey":
        survey = cls(**{name: vars(gradients)[name] for name in cls.__dataclass_fields__})
        every, survey.kept = torch.arange(len(all_groups(survey.problem))), None
        norms = [rows.squared_norms(torch.float64) for rows in survey.rows(every, len(every))]
        survey.masses = torch.cat(norms, dim=1).T.cpu()
        return survey

    @property
    def layout(self) -> list[list[int]]:
        return [[self.problem.derivatives.size]]

    def rows(self, chosen: Tensor, most: int) -> Iterator[Rows]:
        def shares(loss: BatchLoss) -> Tensor:
            return loss.weights.any(1, keepdim=True).double() / self.problem.examples.draws

        for sums, counts in group_sums(
            self.problem, all_groups(self.problem)[chosen], most, shares
        ):
            centred = sums[:1] - counts.to(sums) * self.mean_row.to(sums)
            yield Rows([Dense(centred / self.problem.count**0.5)])
