"""The size of `refit` under Kronecker curvature, and the noise of a regression.

The curvature gives the shape of the error bars, which hardly depends on λ. Their size follows from
the training rows only if the weights' norm says how freely they were fitted. A pretrained network's
does not, and one that fits every row has no residuals left. Held-out rows then set it: the mean
epistemic variance there is a fixed share of the gap between the two mean squared errors.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sigmahat.core.examples import Batches
from sigmahat.core.likelihoods import Normal
from sigmahat.core.loss import BatchLoss, evaluated
from sigmahat.core.noise import noise_factors
from sigmahat.core.probabilities import saturated_std
from sigmahat.delta.estimators import REFIT
from sigmahat.delta.held_out import VARIANCE_PER_GAP, Errors, error_table, gap_between
from sigmahat.delta.kronecker.curvature import Kronecker
from sigmahat.delta.kronecker.gauge import Squares
from sigmahat.delta.kronecker.survey import Survey, evenly_drawn
from sigmahat.delta.problem import Problem
from sigmahat.delta.request import Request

# Chosen on the design half of benchmarks/sizes.
L2_PER_LIKELIEST = 3.0
_WEIGHTS_PER_LABEL, _WEIGHTS_PER_VALUE = 30, 0.5  # up to which the training rows give the size
_OUTPUTS = 96  # held-out ones whose variance is measured
_LEAST_HELD_OUT = 20


def what_is_missing(problem: Problem, request: Request, validation: Batches | None) -> str | None:
    """Why the size can't be found, if it can't."""
    if not request.measures_influence or _training_rows_suffice(problem):
        return None
    sizes = f"With {problem.derivatives.size:,} weights for {problem.count:,} training rows"
    wanted = "size of the error bars" if REFIT in request.estimators else "noise"
    if validation is None or len(validation) < _LEAST_HELD_OUT:
        other = "weights='last_layer'" if REFIT in request.estimators else "noise="
        return (
            f"{sizes}, only held-out rows can show the {wanted}. Pass a few hundred that the "
            f"network was not trained on, as validation=(x, y). Otherwise pass {other}."
        )
    if problem.examples.draws > 1:
        return (
            f"{sizes}, the {wanted} comes from how much larger the errors are on the held-out "
            "rows, which augmentation hides. Pass the training rows without augmentation."
        )
    return None


def _training_rows_suffice(problem: Problem) -> bool:
    most = _WEIGHTS_PER_LABEL if problem.likelihood.classifies else _WEIGHTS_PER_VALUE
    return problem.derivatives.size <= most * problem.count


def sized(
    curvature: Kronecker, problem: Problem, survey: Survey, held_out: Problem | None
) -> Kronecker:
    refit, has_noise = curvature.changed(estimator=REFIT), isinstance(problem.likelihood, Normal)
    if held_out is None:
        return curvature.changed(noise_factors=_left_out(refit, survey) if has_noise else ())
    tables, chances = [], []
    for batch in held_out.examples.each():
        loss = evaluated(held_out.derivatives.module, batch, problem.likelihood)
        tables.append(error_table(loss))
        chances.append(_chances(loss).sum(1))
    errors = Errors(survey.errors, torch.cat(tables), problem.likelihood.classifies)
    variance_at = _mean_variance(refit, held_out, torch.cat(chances), errors.units)
    gap, error = gap_between(errors.held_out, errors.training)
    error = max(error, 1 / len(errors.unseen))  # rows that are all right by chance seem precise
    variance = VARIANCE_PER_GAP * max(gap, error)
    if problem.examples.draws > 1:  # augmented rows are harder, so their gap says nothing
        variance = variance_at(1)
    elif _training_rows_suffice(problem):  # their size stands, as far as the gap allows
        least, most = (VARIANCE_PER_GAP * each for each in (gap - error, max(gap, 0) + error))
        variance = min(max(variance_at(1), least), most)
    factors: list[float] = []
    if has_noise:
        known, squares, noise, _ = errors.unseen.unbind(1)
        epistemic = (variance * errors.units / noise.shape[1]).expand_as(noise)
        factors = noise_factors(squares, noise, epistemic, known).tolist()
    return curvature.changed(gain=_gain_for(variance, variance_at), noise_factors=factors)


def _left_out(refit: Kronecker, survey: Survey) -> list[float]:
    """The training residuals are too small by the mean leverage."""
    (values, counts), (known, squares, noise, _) = refit.histogram, survey.errors.unbind(1)
    leverage = float(counts @ (values / (values + refit.damping))) / refit.settings.count
    ratios = ((known * squares / noise).sum(0) / known.sum(0)).nan_to_num(1)
    return (ratios / (1 - leverage / len(ratios))).tolist()


def _chances(loss: BatchLoss) -> Tensor:
    """About how much variance each output has [n, D]. A wide σ reaches even the sure ones."""
    family, mean = loss.likelihood, loss.likelihood.mean(loss.outputs)
    known = torch.func.vjp(family.by_target, mean)[1]((loss.weights > 0).to(mean))[0]
    slopes = (mean * (1 - mean)).clamp_min(1e-16) if family.classifies else torch.ones_like(mean)
    return known * (slopes**0.75 + 0.1 * (slopes.log() / 4).softmax(1))


def _mean_variance(
    refit: Kronecker, held_out: Problem, chances: Tensor, units: Tensor
) -> Callable[[float], float]:
    """From a gain to the held-out rows' mean epistemic variance, summed over their outputs. It is
    estimated from a few outputs, each of which takes one backward pass."""
    derivatives, family = held_out.derivatives, held_out.likelihood
    gauge = Squares(refit.bases, [refit.variance_of], derivatives)
    size = gauge.chunks(1, held_out.chunk_bytes, held_out.examples.sample.inputs)[0]
    generator, found = torch.Generator().manual_seed(0), []
    for _, loss, pullback in held_out.losses(size, evenly_drawn(chances, _OUTPUTS, generator)):
        own = _chances(loss)
        columns = own.cpu().multinomial(1, generator=generator).to(own.device)
        direction = family.mean_jacobian(loss.outputs, columns.T)
        slopes = direction[0].abs().amax(1).clamp_min(1e-300)  # of a probability, p(1 − p)
        variances = gauge.variances(pullback, direction / slopes[:, None])[0, 0]
        own = (own * units.to(own)).gather(1, columns)[:, 0]
        found.append(torch.stack([variances, slopes, own], dim=1).cpu())
    variances, slopes, own = torch.cat(found).T
    shares = chances.sum() / chances.count_nonzero() / own

    def variance_at(gain: float) -> float:
        stds = (gain * variances).sqrt()
        stds = saturated_std(slopes, stds) if family.classifies else slopes * stds
        return float((stds.square() * shares).mean())

    return variance_at


def _gain_for(variance: float, variance_at: Callable[[float], float]) -> float:
    low, high = 1e-12, 1e12
    for _ in range(40):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if variance_at(middle) > variance else (middle, high)
    return high
