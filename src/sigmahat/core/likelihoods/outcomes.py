"""Expectations under any distribution of one number, by quadrature, which is the same each time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, transform_to

_REACH = 4.0  # the grid is sinh of even steps, and so ends 27 standard deviations out
_FOR_FISHER = 128
_QUANTILES = torch.special.ndtri((torch.arange(48).double() + 0.5) / 48)
NORMAL_DRAWS = _QUANTILES / _QUANTILES.square().mean().sqrt()
"""Equally likely values of a standard normal."""


class Outcomes(NamedTuple):
    """Cells that cover the possible values: [cells, n, D], and one edge more. A cell of whole
    numbers runs up to the number before its upper edge."""

    edges: Tensor
    values: Tensor
    probabilities: Tensor


def outcomes(
    log_density: Callable[[Tensor], Tensor], support: Any, mean: Tensor, std: Tensor, cells: int
) -> Outcomes:
    if not (mean.isfinite() & std.isfinite()).all():
        raise ValueError("The likelihood's distribution must have a finite mean and variance.")
    steps = torch.linspace(-_REACH, _REACH, 2 * cells + 1).to(mean).sinh()[:, None, None]
    if support.is_discrete:
        least, most = limits(support, mean)
        edges = (mean + std.clamp_min(1) * steps[::2]).round().clamp(least, most + 1)
        values = ((edges[:-1] + edges[1:] - 1) / 2).round().clamp(least, most)
        log_widths = edges.diff(dim=0).log()
    else:
        onto = transform_to(support)
        centre = onto.inv(mean)
        tangent = std / onto.log_abs_det_jacobian(centre, mean).exp()
        secant = (onto.inv(mean + std) - centre).abs().nan_to_num(math.inf)  # lest exp overflow
        grid = centre + tangent.minimum(secant) * steps
        edges, values = onto(grid[::2]), onto(grid[1::2])
        log_widths = onto.log_abs_det_jacobian(grid[1::2], values) + grid[::2].diff(dim=0).log()
    logs = (log_density(values) + log_widths).nan_to_num(-math.inf, -math.inf)
    return Outcomes(edges, values, logs.softmax(0))


def limits(support: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the most that a target can be."""
    if support is torch.distributions.constraints.boolean:
        return like.new_zeros(()), like.new_ones(())
    ends = getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)
    least, most = (torch.as_tensor(end).to(like) for end in ends)
    return least, most


def fisher_roots(distribution: Callable[[Tensor], Distribution], outputs: Tensor) -> Tensor:
    """For each target, the symmetric root of the covariance of its loss's gradient by its k
    outputs: [n, D, k, k]."""
    given = distribution(outputs)
    table = outcomes(given.log_prob, given.support, given.mean, given.stddev, _FOR_FISHER)
    with torch.enable_grad():
        raw = outputs.detach().repeat(_FOR_FISHER, 1).requires_grad_()
        total = distribution(raw).log_prob(table.values.flatten(0, 1)).sum()
        scores = torch.autograd.grad(total, raw)[0].nan_to_num(0, 0, 0)
    scores = scores.view(_FOR_FISHER, len(outputs), -1, table.values.shape[2])
    scores = scores * table.probabilities.sqrt()[:, :, None]
    values, axes = torch.linalg.eigh(torch.einsum("cnid,cnjd->ndij", scores, scores))
    return axes * values.clamp_min(0).sqrt()[..., None, :] @ axes.mT
