"""One pass over the training rows that measures what the `refit` estimator needs.

An example with leverage h has fitted away that share of its own residual r. Its pull on the
weights, were it resampled, goes with something between r²/(1 − h), which is right for small
changes of its weight, and r²/(1 − h)², which is right for leaving it out.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sigmahat.core.likelihoods import Gaussian, Heteroscedastic, Likelihood, Normal
from sigmahat.core.loss import BatchLoss
from sigmahat.core.progress import progress_bar
from sigmahat.delta.group_sums import all_groups, group_sums
from sigmahat.delta.interpolation import error_corrections
from sigmahat.delta.linear_model import LinearModel
from sigmahat.delta.problem import Problem
from sigmahat.delta.products import add_gram, mirror
from sigmahat.delta.rows import Dense, Rows

# Chosen on the design half of benchmarks/sizes.
_LEFT_OUT = 1 / 3  # the share of r²/(1 − h)² in an example's pull
_LEFT_OUT_IN_NOISE = 0.55  # and in the noise; the rest of a left-out residual is epistemic
_NOISE_FLOOR = 2.0  # times the mean leverage and the typical variance
_SEED_GAIN, _SEED_POWER = 1.25, 2 / 3
_SEED_FITTED = 0.85  # times the mean leverage: the share of the seed's effect that V′ holds
_LEAST_SEED = 0.4  # times V over the GGN, so that σ grows away from the data
_LEAST_OWN_PULL = 0.05  # the share of V′ that is left after the chance of augmentation
_WELL_DETERMINED = 16  # the power of μ/(μ + λ) that picks out eigenvalues far above λ


@dataclass(frozen=True)
class Influence:
    l2: float
    """The effective λ."""
    scatter: Tensor
    """V′ [K, K]: the covariance of the corrected gradients, in the GGN's eigenvectors."""
    scatter_outside: float
    curvature_outside: float
    """The traces of V′ and of the GGN outside those."""
    seed: float
    """Nλ times the variance, from seed to seed, of a weight that the data leave free."""
    jitter: Tensor
    """[K]: the variance of the mean gradient at which training stops."""
    noise_factors: list[float]
    noise_floors: list[float]
    """In regression, new rows have the factor times (training's noise variance + the floor)."""
    gain: float = 1.0
    """Multiplies the whole covariance, as held-out rows ask."""

    def noise_model(self, likelihood: Likelihood) -> Likelihood:
        """Training's likelihood, with the noise that is expected of new rows."""
        if not self.noise_factors:
            return likelihood
        assert isinstance(likelihood, Normal)
        if isinstance(likelihood, Heteroscedastic):
            likelihood = replace(likelihood, floors=tuple(self.noise_floors))
        return likelihood.widened(torch.tensor(self.noise_factors, dtype=torch.float64))


class _Examples(NamedTuple):
    """A chunk of them, or of their groups, each along its own whitened residual."""

    residual: Tensor
    """[n], as it would be at the minimum."""
    inside: Tensor
    """The row's projections [n, K]."""
    outside: Tensor
    """[n]: the squared length of the rest."""
    unfitted: Tensor
    """1 − h"""
    moved: Tensor
    """[n, 1]: the row's squared effect on the training outputs. With augmentation, a second
    column has the part of that which is the chance of these draws."""
    noise: Tensor
    """From `_noise_sums`."""


def measure_influence(problem: Problem, model: LinearModel, drawn: Tensor) -> Influence:
    """`drawn` is the weights, with zeros for those whose start makes no difference."""
    spectrum, l2, count = model.spectrum, model.effective_l2(), problem.count
    rank, sums = len(spectrum.values), defaultdict[str, Any](float)
    scatter = spectrum.vectors.new_zeros(rank, rank)
    for chunk in _chunks(problem, model, l2):
        pull = chunk.residual * _inflation(chunk.unfitted, _LEFT_OUT).sqrt()
        gradients = (chunk.inside * pull[:, None]).to(scatter)
        add_gram(scatter, gradients.T.contiguous())
        terms = {
            "gradient": gradients,
            "scatter outside": (chunk.outside.sqrt() * pull).square(),
            "curvature outside": chunk.outside,
            "scatter": (chunk.inside.square().sum(1) + chunk.outside) * chunk.residual.square(),
            "leverage": (1 - chunk.unfitted) * chunk.noise[:, 2].any(1),
            "moved": chunk.moved * pull[:, None].square(),
            **_noise_terms(chunk),
        }
        for name, values in terms.items():
            sums[name] += values.sum(0)
    mirror(scatter)
    means = {name: total / count for name, total in sums.items()}
    units, correction = float(sums["units"]), 1.0
    leverage, mean = float(sums["leverage"]) / units, means["gradient"] * (count / units) ** 0.5
    factors = floors = torch.empty(0)
    if isinstance(problem.likelihood, Normal):
        factors, noise = sums["noise"] / sums["weight"], (sums["log noise"] / sums["weight"]).exp()
    if isinstance(problem.likelihood, Gaussian):
        left_out = noise * sums["left-out error"] / sums["weight"]
        each, correction = error_corrections(problem, leverage, left_out)
        factors = factors * each
    elif isinstance(problem.likelihood, Heteroscedastic):  # whose variances are fitted too
        factors, floors = factors / (1 - leverage), _NOISE_FLOOR * leverage * noise
        factors, floors = factors.nan_to_num(1), floors.nan_to_num(0)  # a target that no row has
    if problem.examples.draws > 1:  # training has averaged over far more draws than these
        correction *= max(_LEAST_OWN_PULL, 1 - float(sums["moved"][1] / sums["moved"][0]))
    unseen = (spectrum.trace or 0.0) - float(spectrum.values.sum())  # holds the other rows too
    least_seed = _LEAST_SEED * (1 - leverage) ** 2 * float(means["scatter"]) / (spectrum.trace or 1)
    return Influence(
        l2,
        (scatter / count).addr_(mean, mean, alpha=-1) * correction,
        float(means["scatter outside"]) * correction * (not spectrum.complete),
        max(float(means["curvature outside"]), unseen) * (not spectrum.complete),
        max(_seed(model, l2, drawn, count) * (1 - _SEED_FITTED * leverage), least_seed),
        _jitter(model, l2),
        factors.tolist(),
        floors.tolist(),
    )


def _chunks(problem: Problem, model: LinearModel, l2: float) -> Iterator[_Examples]:
    vectors, step = model.spectrum.vectors, model.in_weights(model.step(l2))[:, None]
    size = problem.derivatives.chunks(1, 64 * vectors.shape[1], problem.chunk_bytes)[0]
    exposure = (model.values / (model.values + l2) ** 2).to(vectors.device)
    grouped, count = problem.examples.groups is not None, problem.count
    total = len(all_groups(problem)) if grouped else len(problem.examples)
    with progress_bar("Leverages", total, "groups" if grouped else "examples") as bar:
        for rows, scale, residual, noise in (_of_groups if grouped else _of_examples)(
            problem, size
        ):
            inside = rows.times(vectors).double() * scale[:, None]
            norms = rows.squared_norms(vectors.dtype) * scale.square()
            outside = model.spectrum.remainder(norms, squares := inside.square())
            unfitted = _unfitted_share(model, l2, squares[0] / count, outside[0] / count)
            moved = (squares @ exposure[:-1] + outside * exposure[-1]).T
            residual = residual + rows.times(step)[0, :, 0] * scale
            yield _Examples(residual, inside[0], outside[0], unfitted, moved, noise)
            bar.update(len(scale))


def _of_examples(problem: Problem, size: int) -> Iterator[tuple[Rows, Tensor, Tensor, Tensor]]:
    """Their rows along their residuals, what multiplies each, the residuals and `_noise_sums`."""
    for _, loss, pullback in problem.losses(size):
        direction, residual = loss.along_residuals
        root = loss.combined(direction)
        scale = root.abs().amax(1).clamp_min(1e-300)  # or a sure example's row would underflow
        yield pullback((root / scale[:, None])[None]), scale, residual, _noise_sums(loss)


def _of_groups(problem: Problem, size: int) -> Iterator[tuple[Rows, Tensor, Tensor, Tensor]]:
    """A group is one example, with all the outputs of its rows."""
    for gradients, sums in group_sums(problem, all_groups(problem), size, _noise_sums):
        residual = sums[:, 0, 0].sqrt()
        yield Rows([Dense(gradients)]), residual.reciprocal().nan_to_num(0, 0), residual, sums


def _noise_sums(loss: BatchLoss) -> Tensor:
    """[n, 4, D]: the squared length of the whitened residual; and for each target of a normal, its
    part of that, its weight, and its weight times its log variance."""
    squares = loss.whitened_residuals.square()
    if not isinstance(loss.likelihood, Normal):
        return torch.stack([squares.sum(1), *[loss.weights.sum(1)] * 3], dim=1)[..., None]
    logs = loss.weights * loss.likelihood.noise_variance(loss.outputs).log()
    length = squares.sum(1, keepdim=True).expand_as(logs)
    return torch.stack([length, squares[:, : logs.shape[1]], loss.weights, logs], dim=1)


def _noise_terms(chunk: _Examples) -> dict[str, Tensor]:
    (length, own, weights, logs), unfitted = chunk.noise.unbind(1), chunk.unfitted[:, None]
    squares = (own / length).nan_to_num(0) * chunk.residual[:, None].square()
    return {
        "noise": squares * _inflation(unfitted, _LEFT_OUT_IN_NOISE),
        "left-out error": squares * _inflation(unfitted, 1),
        "log noise": logs,
        "weight": weights,
        "units": weights.any(1).double(),
    }


def _inflation(unfitted: Tensor, left_out: float) -> Tensor:
    return (1 - left_out) / unfitted + left_out / unfitted.square()


def _unfitted_share(model: LinearModel, l2: float, inside: Tensor, outside: Tensor) -> Tensor:
    """1 − h, from a row's squared projections [n, K] and remainder [n], both over N.

    Without a penalty, a row's shares of its own fit add up to at most one. What the K eigenvectors
    leave of that one is taken to lie in a single direction, which keeps h below one at any K.
    """
    values = model.spectrum.values.to(inside.device)
    values = values.clamp_min(l2 * 1e-6)
    free = (1 - inside @ values.reciprocal()).clamp_min(1e-300)
    unfitted = inside @ (l2 / (values * (values + l2))) + free * l2 / (l2 + outside / free)
    return unfitted.clamp(l2 / (l2 + float(values[0])), 1)


def _jitter(model: LinearModel, l2: float) -> Tensor:
    """Where the data determine the weights well, a gradient is left by the last noisy steps."""
    values = model.spectrum.values
    gradient = model.step(l2)[:-1] * (values + l2)
    return gradient.square() * (values / (values + l2)) ** _WELL_DETERMINED


def _seed(model: LinearModel, l2: float, drawn: Tensor, count: int) -> float:
    """What the data leave free is as random as the weights themselves, but for the share of them
    that a penalty explains: at its minimum, a network has forgotten its start."""
    vectors, values = model.spectrum.vectors, model.spectrum.values
    pairs = zip(drawn.to(vectors).split(4096), vectors.split(4096), strict=True)
    spreads = torch.as_tensor(sum(weights.square() @ part.square() for weights, part in pairs))
    exposure = values / (values + l2) ** 2
    variance = float(exposure @ spreads.double().cpu() / exposure.sum())
    # Both are what the outputs would move by: on to the minimum, and if free weights were zeroed.
    distance = float(values @ model.step(l2)[:-1].square())
    whole = float(exposure @ model.weights[:-1].square()) * l2**2
    unexplained = distance / whole if distance < whole else 1.0
    return _SEED_GAIN * count * l2 * variance * unexplained**_SEED_POWER
