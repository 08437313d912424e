"""What a fit can say about its own validity."""

from dataclasses import dataclass

from sigmahat.core.objective import Objective
from sigmahat.delta.curvature import Curvature
from sigmahat.delta.estimators import REFIT
from sigmahat.delta.subnetwork import Subnetwork


@dataclass(frozen=True)
class Diagnostics:
    """What a kind of curvature does not measure is None."""

    curvature: str
    """`eigenpairs` or `kronecker`."""
    cost: float
    gradient_norm: float | None
    """Of the cost, at the λ of the fit. The method assumes a minimum, where this is near zero."""
    weights: int
    live_weights: int
    """Those left after removing dead units."""
    sketched: bool
    """Whether the GGN is a random estimate. The bounds then cover truncation, not that noise."""
    effective_l2: float | None
    """For `refit`, the λ that the training had in effect. None for the other estimators."""
    eigen_residual: float | None = None
    """The largest ‖Mq − λₖq‖/λₖ. The bounds assume that it is small; a dense solve gives zero."""
    rank_ratio: float | None = None
    """λ_K/λ. At 1, more eigenpairs would change nothing."""
    lowest_hessian_eigenvalue: float | None = None
    """The lowest that the solver met, λ included; None if the estimator has no Hessian."""
    hessian_below_l2: bool = False
    """Whether that lies below λ. Such eigenvalues are treated as λ."""
    drawn_rows: int | None = None
    """The rows, or groups, from which Kronecker curvature was measured."""


def diagnose(network: Subnetwork, curvature: Curvature, objective: Objective) -> Diagnostics:
    return Diagnostics(
        curvature=curvature.name,
        cost=objective.cost,
        gradient_norm=objective.gradient_norm,
        weights=network.size,
        live_weights=network.live_size,
        effective_l2=curvature.damping if curvature.estimator == REFIT else None,
        **curvature.diagnostics(),
    )
