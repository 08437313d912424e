"""One pass over the training rows that measures what the `refit` estimator needs.

An example with leverage h has fitted away that share of its own residual r. Its pull on the
weights, were it resampled, goes with something between r²/(1 − h), which is right for small
changes of its weight, and r²/(1 − h)², which is right for leaving it out.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sigmahat.core.examples import spans
from sigmahat.core.progress import progress_bar
from sigmahat.delta.linear_model import LinearModel
from sigmahat.delta.products import add_gram, mirror
from sigmahat.delta.row_matrix import Problem, along_residuals

# Chosen on the design half of benchmarks/sizes.
LEFT_OUT_CLASSES, LEFT_OUT_VALUES = 1 / 3, 0.12  # the share of r²/(1 − h)² in an example's pull
LEFT_OUT_NOISE = 0.4  # and in the noise; the rest of a left-out residual is epistemic
SEED_GAIN, SEED_POWER = 1.3, 2 / 3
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
    """In regression, each output's noise variance over the one that training saw."""
    gain: float = 1.0
    """Multiplies the whole covariance, as held-out rows ask."""


def measure_influence(problem: Problem, model: LinearModel, drawn: Tensor) -> Influence:
    """`drawn` is the weights, with zeros for those whose start makes no difference."""
    derivatives, likelihood, count = problem.derivatives, problem.likelihood, len(problem.examples)
    vectors, l2 = model.spectrum.vectors, model.effective_l2()
    step, rank = model.in_weights(model.step(l2))[:, None], vectors.shape[1]
    left_out = LEFT_OUT_CLASSES if likelihood.classifies else LEFT_OUT_VALUES
    scatter, mean = vectors.new_zeros(rank, rank), vectors.new_zeros(rank)
    pull_outside = curvature_outside = leverage = noise = torch.zeros((), dtype=torch.float64)
    size = derivatives.chunks(1, 64 * rank, problem.chunk_bytes)[0]
    with progress_bar("Leverages", count, "examples") as bar:
        for span in spans(count, size):
            batch = problem.examples[span]
            outputs, pullback = derivatives.at(batch.inputs)
            targets = batch.targets.to(outputs.device)
            direction, residual = along_residuals(likelihood, outputs, targets)
            root = likelihood.fisher_sum(outputs, direction)
            scale = root.abs().amax(1).clamp_min(1e-300)  # or a sure example's row would underflow
            rows = pullback((root / scale[:, None])[None])
            inside = rows.times(vectors)[0].double() * scale[:, None]
            norms = rows.squared_norms(vectors.dtype)[0] * scale.square()
            outside = model.spectrum.remainder(norms, inside.square())
            unfitted = _unfitted_share(model, l2, inside.square() / count, outside / count)
            residual = residual + rows.times(step)[0, :, 0] * scale  # as at the minimum
            pull = residual * _inflation(unfitted, left_out).sqrt()
            gradients = (inside * pull[:, None]).to(vectors.dtype)
            add_gram(scatter, gradients.T.contiguous())
            mean += gradients.sum(0) / count
            pull_outside = pull_outside + (outside.sqrt() * pull).square().sum()
            curvature_outside = curvature_outside + outside.sum()
            leverage = leverage + (1 - unfitted).sum() / count
            if not likelihood.classifies:
                squares = (direction[:, : targets.shape[1]] * residual[:, None]).square()
                noise = noise + _inflation(unfitted, LEFT_OUT_NOISE) @ squares / count
            bar.update(len(batch))
    mirror(scatter)
    spectrum = model.spectrum
    unseen = (spectrum.trace or 0.0) - float(spectrum.values.sum())  # holds the other rows too
    return Influence(
        l2,
        (scatter / count).addr_(mean, mean, alpha=-1),
        float(pull_outside) / count * (not spectrum.complete),
        max(float(curvature_outside) / count, unseen) * (not spectrum.complete),
        _seed(model, l2, drawn, count) * (1 - float(leverage)),
        _jitter(model, l2),
        [] if likelihood.classifies else noise.tolist(),
    )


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
    return SEED_GAIN * count * l2 * variance * unexplained**SEED_POWER
