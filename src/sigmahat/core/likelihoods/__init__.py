"""How a network's raw outputs [n, width] become a loss, a mean and a noise variance."""

import math
from typing import Any

import torch

from sigmahat.core.choices import LIKELIHOODS, VARIANCE_HEADS, require_choice
from sigmahat.core.likelihoods.base import Likelihood, unit_rows
from sigmahat.core.likelihoods.classes import Bernoulli, Categorical
from sigmahat.core.likelihoods.counts import Poisson
from sigmahat.core.likelihoods.normal import Gaussian, Heteroscedastic, Normal, normal_nll
from sigmahat.core.likelihoods.positions import PerPosition

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "Normal",
    "PerPosition",
    "Poisson",
    "make_likelihood",
    "normal_nll",
    "unit_rows",
]

_KINDS: tuple[type[Likelihood], ...] = (Categorical, Bernoulli, Gaussian, Heteroscedastic, Poisson)


def make_likelihood(
    name: str | Likelihood, noise: Any = None, variance: str | None = None, **saved: Any
) -> Likelihood:
    """From a user's arguments, or from the `settings` of one."""
    if isinstance(name, Likelihood):
        if noise is not None or variance is not None:
            raise ValueError("noise= and variance= don't apply to a Likelihood of your own.")
        return name
    if isinstance(name, type) and issubclass(name, Likelihood):
        raise TypeError(f"Pass an instance, as in likelihood={name.__name__}(), not the class.")
    if "attributes" in saved:
        return Likelihood.users_own(name, **saved)
    if "positions" in saved:
        return PerPosition(make_likelihood(name), **saved["positions"])
    require_choice("likelihood", name, LIKELIHOODS)
    if variance is not None:
        require_choice("variance", variance, VARIANCE_HEADS)
        if name != Heteroscedastic.name:
            raise ValueError(f"variance= belongs to likelihood='heteroscedastic', not {name!r}.")
        if noise is None:
            return Heteroscedastic(variance, **{k: tuple(v) for k, v in saved.items()})
    if noise is None:
        return next(kind for kind in _KINDS if kind.name == name)()
    if name != Gaussian.name:
        raise ValueError(f"noise= belongs to likelihood='gaussian', not {name!r}.")
    deviations = torch.as_tensor(noise, dtype=torch.float64).flatten().tolist()
    if not all(0 < deviation < math.inf for deviation in deviations):
        raise ValueError(f"noise is a standard deviation and must be positive, not {noise}.")
    return Gaussian(tuple(deviations))
