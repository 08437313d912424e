"""What a fit can say about its own validity."""

from dataclasses import dataclass

from sigmahat.core.objective import Objective
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.estimators import REFIT
from sigmahat.delta.subnetwork import Subnetwork


@dataclass(frozen=True)
class Diagnostics:
    cost: float
    gradient_norm: float
    """Of the cost, at the λ of the fit. The method assumes a minimum, where this is near zero."""
    eigen_residual: float
    """The largest ‖Mq − λₖq‖/λₖ. The bounds assume that it is small; a dense solve gives zero."""
    rank_ratio: float
    """λ_K/λ. At 1, more eigenpairs would change nothing."""
    lowest_hessian_eigenvalue: float | None
    """The lowest that the solver met, λ included; None if the estimator has no Hessian."""
    hessian_below_l2: bool
    """Whether that lies below λ. Such eigenvalues are treated as λ."""
    weights: int
    live_weights: int
    """Those left after removing dead units."""
    sketched: bool
    """Whether the GGN is a random estimate. The bounds then cover truncation, not that noise."""
    effective_l2: float | None
    """For `refit`, the λ that the training had in effect. None for the other estimators."""


def diagnose(network: Subnetwork, covariance: Covariance, objective: Objective) -> Diagnostics:
    spectrum, l2 = covariance.inverted, covariance.l2
    has_hessian = "hessian" in covariance.matrices
    return Diagnostics(
        cost=objective.cost,
        gradient_norm=objective.gradient_norm,
        eigen_residual=max(covariance.spectra[name].residual for name in covariance.matrices),
        rank_ratio=1 + spectrum.ceiling(covariance.rank) / covariance.damping,
        lowest_hessian_eigenvalue=spectrum.lowest + l2 if has_hessian else None,
        hessian_below_l2=has_hessian and spectrum.lowest < -1e-3 * l2,  # less is rounding
        weights=network.size,
        live_weights=len(network.live),
        sketched=covariance.sketched and "ggn" in covariance.matrices,
        effective_l2=covariance.damping if covariance.estimator == REFIT else None,
    )
