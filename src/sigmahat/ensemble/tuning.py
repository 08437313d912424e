"""Settings chosen by cross-validation on the training rows: λ, and the scale of the variance."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sigmahat.core.likelihoods import normal_nll
from sigmahat.ensemble.fitting import Workshop
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.mixture import member_outputs, mixture
from sigmahat.ensemble.recipe import Recipe

PRECISIONS = (0.2, 2.0, 10.0, 40.0)
"""Nλ: the penalty as the precision of a prior, which depends little on the number of rows."""
FOLDS = 5
PILOTS = 3
_ENOUGH_HELD_OUT = 1000  # rows; larger sets need only some of the folds
_COVERAGE = (0.935, 0.955)  # of 95% intervals. The final fit has more rows, and covers a bit more.


def regression_recipe(rows: int, network: nn.Module) -> dict[str, Any]:
    """What a mean-and-variance ensemble trains with, unless told otherwise."""
    widest = max(weight[0].numel() if weight.ndim > 1 else 1 for weight in network.parameters())
    return {
        "l2": "auto",
        "steps": max(3000, 100 * round(math.sqrt(rows))),
        # An Adam step moves a unit's input in proportion to the number of its weights.
        "learning_rate": 0.02 * min(1, 100 / widest),
        "beta": 0.5,
        "clip": 1.0,
    }


@dataclass(frozen=True)
class Pilot(Member):
    """A member that leaves out one fold of the rows."""

    fold: int
    l2: float

    def held_out(self, count: int) -> Tensor:
        order = np.random.default_rng(self.seed % 2**64).permutation(count)
        return torch.from_numpy(order[self.fold :: FOLDS])

    def rows(self, count: int) -> Tensor:
        return torch.ones(count).index_fill(0, self.held_out(count), 0).nonzero().flatten()

    def penalty(self, recipe: Recipe) -> float:
        return self.l2


class Tuned(NamedTuple):
    l2: float
    variance_scale: float


def cross_validate(workshop: Workshop, recipe: Recipe, size: int, seed: int) -> Tuned:
    """For an ensemble of `size`: the λ whose pilots have the lowest NLL on held-out rows."""
    examples, likelihood = workshop.examples, workshop.likelihood
    teams = _pilots(len(examples), size, seed)
    networks = iter(workshop.train([pilot for team in teams for pilot in team], recipe)[0])
    seen: dict[float, list[tuple[Tensor, Tensor, Tensor]]] = {}
    for team in teams:
        held_out = examples[team[0].held_out(len(examples))]
        outputs = member_outputs(team, [next(networks) for _ in team], held_out.inputs)
        p = mixture(outputs, likelihood, 0, torch.float64)
        seen.setdefault(team[0].l2, []).append((p.mean, p.total_std, held_out.targets.cpu()))
    scores = {}
    for l2, parts in seen.items():
        mean, std, targets = (torch.cat(each) for each in zip(*parts, strict=True))
        if likelihood.classifies:
            scores[Tuned(l2, 1.0)] = likelihood.nll(likelihood.logits(mean), targets).mean()
        else:
            squares = (targets - mean).square()
            variance = squares.mean(0) if likelihood.needs_noise else std.square()
            scale = _variance_scale(squares / variance)
            scores[Tuned(l2, scale)] = normal_nll(squares, scale * variance).mean()
    return min(scores, key=lambda tuned: float(scores[tuned]))


def _pilots(count: int, size: int, seed: int) -> list[list[Pilot]]:
    """A small ensemble for each λ and fold. Across λ they share their initial weights."""
    if count < 2 * FOLDS:
        raise ValueError(f"{count} rows are too few to choose settings on. Give l2= and steps=.")
    folds = min(FOLDS, math.ceil(FOLDS * _ENOUGH_HELD_OUT / count))
    return [
        [
            Pilot(seed, "pilot", fold * PILOTS + i, False, False, fold, precision / count)
            for i in range(min(size, PILOTS))
        ]
        for precision in PRECISIONS
        for fold in range(folds)
    ]


def _variance_scale(squared_z: Tensor) -> float:
    """The likeliest factor of those with the right coverage, which one outlier can't double."""
    low, high = np.quantile(squared_z.numpy(), _COVERAGE) / NormalDist().inv_cdf(0.975) ** 2
    return max(float(np.clip(squared_z.mean().item(), low, high)), 1e-12)
