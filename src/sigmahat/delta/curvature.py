"""All that the Delta method asks of curvature: the variance of Jacobian rows, and draws of weights.

Behind it stand the top eigenpairs (`eigenpairs.py`) and a Kronecker basis (`kronecker/`).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from sigmahat.core.inputs import Inputs
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.storage import Stored
from sigmahat.delta.derivatives import Derivatives, Pullback
from sigmahat.delta.estimators import REFIT
from sigmahat.delta.pushforward import Draws
from sigmahat.delta.quadratic_forms import QuadraticForm


class Gauge(ABC):
    """Measures Jacobian rows for several variants of one fit, which share most of the work."""

    @abstractmethod
    def chunks(self, directions: int, room: int, inputs: Inputs) -> tuple[int, int]:
        """How many examples and directions it takes at once."""

    @abstractmethod
    def deviations(self, pullback: Pullback, directions: Tensor, scales: Tensor) -> Tensor:
        """√(fᵀΣf) and its bounds [variants, 3, R, n], for the rows f along `directions`. Those
        have been divided by `scales` [R, n], and the result stays so."""


class Curvature(ABC):
    """The covariance Σ of the live weights, under one estimator."""

    name: ClassVar[str]
    has_bounds: ClassVar[bool]
    most_rows: ClassVar[int]
    """The outputs that get a Jacobian row each. For more, draws are quicker."""

    # ---- Σ

    @classmethod
    @abstractmethod
    def gauge(cls, variants: Sequence[Self], derivatives: Derivatives) -> Gauge: ...

    @abstractmethod
    def root(self, rows: Tensor, transposed: bool = False) -> Tensor:
        """Dense `rows` [m, P] times S, or times Sᵀ, where Σ = SSᵀ."""

    def variances(self, rows: Tensor) -> Tensor:
        """fᵀΣf [m], for dense rows [m, P]."""
        return self.root(rows).double().square().sum(1)

    def draws(self, derivatives: Derivatives, room: int, count: int | None = None) -> Draws:
        return Draws(self.root, derivatives, room, count)

    @abstractmethod
    def quadratic_form(self) -> QuadraticForm:
        """`variances` as a module, for deployment."""

    @property
    @abstractmethod
    def flat_variance(self) -> float:
        """That of a weight that the data say nothing about."""

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype: ...

    @property
    def saturates(self) -> bool:
        """Whether a probability's σ goes through the sigmoid, and not its tangent."""
        return self.estimator == REFIT

    # ---- Its settings, and the same fit with others

    @property
    @abstractmethod
    def estimator(self) -> str: ...

    @property
    @abstractmethod
    def l2(self) -> float:
        """The λ of the named estimators."""

    @property
    @abstractmethod
    def damping(self) -> float:
        """The λ that this estimator adds before inverting."""

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @abstractmethod
    def using(self, estimator: str | None, rank: int | None, l2: float | None) -> Self:
        """With those changed that are given, or an error if the fit can't serve them."""

    @abstractmethod
    def damped(self, l2: float) -> Self:
        """With another λ, unchecked."""

    @abstractmethod
    def likeliest_l2(self, squared_norm: float) -> float: ...

    @abstractmethod
    def with_seed_share(self, share: float) -> Self: ...

    @abstractmethod
    def alone(self) -> Self:
        """Without what only other estimators need."""

    # ---- The noise, which `refit` measures along with its size

    @abstractmethod
    def noise_model(self, likelihood: Likelihood) -> Likelihood:
        """Training's likelihood, with the noise that `refit` expects of new rows."""

    @abstractmethod
    def without_noise(self) -> Self:
        """For a likelihood that has that noise already."""

    # ---- Its description

    @abstractmethod
    def eigenvalues(self) -> Tensor:
        """Those that are known of the inverted matrix, descending and without λ."""

    @abstractmethod
    def diagnostics(self) -> dict[str, Any]:
        """Its fields of `Diagnostics`."""

    @abstractmethod
    def stored(self) -> Stored: ...

    @classmethod
    @abstractmethod
    def restore(cls, stored: Stored, device: torch.device) -> Self: ...
