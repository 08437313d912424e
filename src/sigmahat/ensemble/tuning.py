"""Settings chosen by cross-validation: λ, when to stop, and the variance's size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from operator import attrgetter
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sigmahat.core.examples import Examples
from sigmahat.core.inputs import spans, tensors_in
from sigmahat.core.likelihoods import Heteroscedastic, Likelihood, Normal, normal_nll
from sigmahat.core.modes import differentiating
from sigmahat.core.prediction import Prediction, by_position
from sigmahat.core.targets import weights_of
from sigmahat.core.weighting import numbered
from sigmahat.ensemble.fitting import Factory, Setup, recipe_from
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.mixture import mixture
from sigmahat.ensemble.outputs import output_blocks
from sigmahat.ensemble.packed import PackedTraining
from sigmahat.ensemble.recipe import Recipe
from sigmahat.ensemble.training import Training

PRECISIONS = (0.1, 1.0, 6.0, 20.0, 50.0)
"""Nλ: the penalty as the precision of a prior, which depends little on the number of rows."""
LEAST_ROWS = 10
_CHOICES = ("l2", "steps", "epochs", "schedule")  # whoever gives one of these has chosen a recipe
_BRIEF_PRECISIONS = (1.0, 6.0, 12.0)
_FLOORS = (0, 0.01, 0.03, 0.1, 0.3, 1)  # of the median variance
_INSURANCE = 0.01  # of NLL
_WEIGHTS_AT_ONCE = 20_000_000
_ENOUGH_HELD_OUT = 1000  # rows; larger sets need only some of the folds
# Of 95% intervals. On a small table the final fit, with all the rows, covers more than its pilots.
_COVERAGE, _SMALL_COVERAGE = (0.94, 0.96), (0.93, 0.945)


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
    folds: int
    l2: float

    def held_out(self, count: int, groups: Any = None) -> Tensor:
        """Whole groups, if there are any."""
        numbers = None if groups is None else numbered(groups)
        units = count if numbers is None else int(numbers.max()) + 1
        order = np.random.default_rng(self.seed % 2**64).permutation(units)
        chosen = torch.from_numpy(order[self.fold :: self.folds])
        return chosen if numbers is None else torch.isin(numbers, chosen).nonzero()[:, 0]

    def rows(self, count: int, groups: Any = None) -> Tensor:
        return torch.ones(count).index_fill(0, self.held_out(count, groups), 0).nonzero().flatten()

    def penalty(self, recipe: Recipe) -> float:
        return self.l2


class HeldOut(NamedTuple):
    """The pilots' predictions for the rows that they left out, with a row for each position."""

    p: Prediction
    targets: Tensor
    weights: Tensor


class Trial(NamedTuple):
    nll: float
    recipe: Recipe
    variance_scale: float = 1.0
    variance_floor: tuple[float, ...] = ()


def settled(setup: Setup, settings: Mapping[str, Any], team: Sequence[Member]) -> PackedTraining:
    """By the recipe that the keywords of `Ensemble.fit` give, or leave to be chosen."""
    rows, family, size, seed = len(setup.examples), setup.likelihood, len(team), team[0].seed
    self_tuning = isinstance(family, Heteroscedastic) and not team[0].resample and size > 1
    self_tuning &= (unchosen := settings.keys().isdisjoint(_CHOICES))
    given = (regression_recipe(rows, setup.sample) if self_tuning else {}) | dict(settings)
    if unchosen and family.needs_noise and rows >= LEAST_ROWS:
        given["l2"] = "auto"  # the noise follows the residuals down, and a fixed λ with it
    automatic = isinstance(given.get("l2"), str) and given["l2"] == "auto"
    recipe = recipe_from(given | {"l2": 0.0} if automatic else given, rows, family)
    if automatic:
        recipe = choose_recipe(setup, recipe, size, seed, self_tuning and "fgsm" not in settings)
    if not self_tuning:
        return PackedTraining(setup, recipe)
    sized = choose_variance(setup, recipe, size, seed)
    return PackedTraining(setup, recipe, sized.variance_scale, sized.variance_floor)


@differentiating()
def choose_l2(
    make_model: Factory,
    examples: Examples,
    likelihood: Likelihood,
    recipe: Recipe,
    seed: int,
    device: torch.device | str | None,
) -> float:
    """The λ that cross-validates best for one network. The recipe's own λ is ignored."""
    member = Member(seed, "delta", 0, resample=False, shared_init=False)
    setup = Setup.open(make_model, examples, likelihood, member, device)
    return choose_recipe(setup, recipe, 1, seed).l2


def choose_recipe(
    setup: Setup, recipe: Recipe, size: int, seed: int, or_brief: bool = False
) -> Recipe:
    """With its λ, for an ensemble of `size`. Pairs of networks rank the candidates well enough.

    `or_brief` also tries an eighth of the steps with FGSM, which suits noisy targets.
    """
    families: list[tuple[Recipe, Sequence[float]]] = [(recipe, PRECISIONS)]
    if or_brief and any(map(torch.is_floating_point, tensors_in(setup.examples.sample.inputs))):
        brief = replace(recipe, steps=recipe.steps // 8, warmup=recipe.warmup // 8, fgsm=True)
        families.append((brief, _BRIEF_PRECISIONS))
    trials = []
    for each, precisions in families:
        candidates = [precision / len(setup.examples) for precision in precisions]
        trials += _cross_validate(setup, each, candidates, 5, min(size, 2), seed)
    return min(trials, key=attrgetter("nll")).recipe


def choose_variance(setup: Setup, recipe: Recipe, size: int, seed: int) -> Trial:
    """Smaller ensembles and fewer rows need wider bars, so these pilots resemble the real fit."""
    return _cross_validate(setup, recipe, [recipe.l2], 10, min(size, 10), seed)[0]


def _cross_validate(
    setup: Setup,
    recipe: Recipe,
    candidates: Sequence[float],
    folds: int,
    size: int,
    seed: int,
) -> list[Trial]:
    if (rows := len(setup.examples)) < LEAST_ROWS:
        raise ValueError(f"{rows} rows are too few to choose settings on. Give l2.")
    found = predict_held_out(PackedTraining(setup, recipe), candidates, folds, size, seed)
    return [_score(replace(recipe, l2=l2), setup.likelihood, found[l2]) for l2 in found]


def predict_held_out(
    training: Training, candidates: Sequence[float], folds: int, size: int, seed: int
) -> dict[float, HeldOut]:
    """Train an ensemble for each λ and fold, in few packs, and predict that fold."""
    setup = training.setup
    examples, likelihood = setup.examples, setup.likelihood
    folds = folds if examples.groups is None else min(folds, len(examples.groups.unique()))
    used = range(min(folds, math.ceil(folds * _ENOUGH_HELD_OUT / len(examples))))
    teams = {
        (l2, fold): [
            Pilot(seed, "pilot", fold * size + i, False, False, fold, folds, l2)
            for i in range(size)
        ]
        for l2, fold in product(candidates, used)
    }
    pilots, weights = [*chain(*teams.values())], sum(map(torch.numel, setup.sample.parameters()))
    packs = (pilots[span] for span in spans(len(pilots), max(1, _WEIGHTS_AT_ONCE // weights)))
    networks = chain.from_iterable(training.train(pack)[0] for pack in packs)
    seen: dict[float, list[HeldOut]] = {l2: [] for l2 in candidates}
    for (l2, _), team in teams.items():
        rows, own = team[0].held_out(len(examples), examples.groups), [*islice(networks, size)]
        for _, batch in examples.pieces(rows):
            p = mixture(output_blocks(team, own, batch.inputs), likelihood, 0, torch.float64)
            p, targets, _ = by_position(p, batch.targets.cpu(), likelihood)
            shares = weights_of(batch, likelihood).cpu().double().reshape(len(targets), -1)
            seen[l2].append(HeldOut(p, targets, shares))
    columns = {l2: list(zip(*parts, strict=True)) for l2, parts in seen.items()}
    return {
        l2: HeldOut(Prediction.joined(ps), *map(torch.cat, rest))
        for l2, (ps, *rest) in columns.items()
    }


def _score(recipe: Recipe, likelihood: Likelihood, predicted: HeldOut) -> Trial:
    p, targets, weights = predicted
    if likelihood.classifies:
        each = getattr(likelihood, "each", likelihood)
        return Trial(float(each.nll(each.logits(p.mean), targets, weights).mean()), recipe)
    if not isinstance(likelihood, Normal):
        return Trial(float((p.predictive(likelihood).losses(targets) * weights).mean()), recipe)
    squares, trials = (targets - p.mean).square(), []
    constant = ((squares * weights).mean(0) / weights.mean(0))[None]
    variance = constant if likelihood.needs_noise else p.total_std.square()
    coverage = _SMALL_COVERAGE if len(targets) < _ENOUGH_HELD_OUT else _COVERAGE
    for floor in (share * variance.median(0).values for share in _FLOORS):
        # The likeliest factor of those with the right coverage, which one outlier can't double.
        ratios = (squares / (variance + floor))[weights > 0].numpy()
        low, high = np.quantile(ratios, coverage) / NormalDist().inv_cdf(0.975) ** 2
        scale = max(float(np.clip(ratios.mean(), low, high)), 1e-12)
        nll = float((normal_nll(squares, scale * (variance + floor)) * weights).nansum(1).mean())
        trials.append(Trial(nll, recipe, scale, tuple(floor.tolist())))
    # At an outlying input the variance can extrapolate to nothing. Held-out rows seldom include
    # one, so take the highest floor that costs them next to nothing.
    best = min(trial.nll for trial in trials)
    return [trial for trial in trials if trial.nll <= best + _INSURANCE * targets.shape[1]][-1]
