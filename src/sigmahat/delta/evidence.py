"""λ by marginal likelihood, for a model that was not trained with a known L2 penalty."""

import math

import torch
from torch import Tensor

from sigmahat.delta.spectrum import Spectrum


def likeliest_l2(spectrum: Spectrum, rank: int, count: int, squared_norm: float) -> float:
    """What the first `rank` eigenvalues leave of the trace is taken to lie at half the last."""
    values = spectrum.values[:rank]
    beyond = max(0.0, (spectrum.trace or 0.0) - float(values.sum()))
    typical = spectrum.ceiling(rank) / 2
    times = torch.cat([torch.ones_like(values), values.new_tensor([typical and beyond / typical])])
    values = torch.cat([values, values.new_tensor([typical])])
    return likeliest_for(values, times, count, squared_norm)


def likeliest_for(values: Tensor, times: Tensor, count: int, squared_norm: float) -> float:
    """Maximise the Laplace evidence −Nλ‖ω‖²/2 − ½ Σ log(1 + μₖ/λ) at fixed weights, where each of
    the eigenvalues `values` comes so many `times`.

    At the maximum Nλ‖ω‖² = Σ μₖ/(μₖ + λ), the number of weights that the data determine. The
    left side rises with λ and the right side falls, so bisection finds it.
    """
    if not squared_norm or not values.any():
        raise ValueError("λ can't be inferred from zero weights or a flat loss. Pass l2=.")
    low, high = -100.0, 50.0
    for _ in range(60):
        middle = (low + high) / 2
        l2 = math.exp(middle)
        determined = float(times @ (values / (values + l2)))
        low, high = (low, middle) if count * l2 * squared_norm > determined else (middle, high)
    return l2
