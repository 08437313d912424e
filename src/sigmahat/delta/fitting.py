"""From a model and its training data to spectra: choose the precision, the routes, K and λ."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sigmahat.core.examples import Examples, Inputs, spread_rows
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.objective import Objective, with_penalty
from sigmahat.delta.budget import Budget
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.eigensolver import TOLERANCE
from sigmahat.delta.estimators import ESTIMATORS
from sigmahat.delta.evidence import likeliest_l2
from sigmahat.delta.hessian import HessianSpectrum
from sigmahat.delta.propagation import Quantity, deviations
from sigmahat.delta.row_matrix import Problem, RowMatrix, Survey, survey_ggn, survey_gradients
from sigmahat.delta.row_spectrum import RowSpectrum
from sigmahat.delta.spectrum import Spectrum
from sigmahat.delta.subnetwork import Subnetwork

_FIRST_AUTO_RANK = 64
_TYPICAL_AUTO_RANK = 512
_SMALL_WORK = 10**9  # multiply-adds, for which float64 costs nothing worth saving
_FLOAT32_CONDITION = 1e4  # λ₁/λ up to which float32 rounding stays below 0.1% of λ


@dataclass(frozen=True)
class Request:
    estimators: Sequence[str]
    rank: int | None
    """None to grow it until the bounds are within `tolerance`."""
    l2: float | None
    """None to infer it."""
    tolerance: float
    budget: Budget

    @property
    def matrices(self) -> list[str]:
        return list(dict.fromkeys(name for e in self.estimators for name in ESTIMATORS[e]))

    def require_room(self, size: int, dtype: torch.dtype) -> None:
        self.budget.require_rank(self.rank or 16, size, dtype, len(self.matrices))


def fit_covariance(
    network: Subnetwork, examples: Examples, likelihood: Likelihood, request: Request
) -> tuple[Covariance, Objective]:
    """The first estimator's covariance, which holds the spectra of the others too."""
    derivatives, count, budget = network.derivatives(examples.inputs), len(examples), request.budget
    problem = Problem(derivatives, examples, likelihood, budget.for_chunks)
    gradients = survey_gradients(problem)
    surveys = {n: survey_ggn(problem) if n == "ggn" else gradients for n in request.matrices}
    squared_norm = network.squared_norm
    # Until it is inferred, λ is what it would be if the data determined just one weight.
    l2 = request.l2 or 1 / (count * (squared_norm or 1))
    dtype = _precision(problem, list(surveys.values()), l2)
    request.require_room(derivatives.size, dtype)
    largest = min(budget.largest_rank(derivatives.size, dtype, len(surveys)), derivatives.size)
    planned, room = (
        request.rank or min(_TYPICAL_AUTO_RANK, largest),
        budget.for_matrix(len(surveys)),
    )
    solvers = {
        name: HessianSpectrum(problem, dtype, room)
        if name == "hessian"
        else RowSpectrum(RowMatrix(survey, l2, dtype, centred=name == "scatter"), planned, room)
        for name, survey in surveys.items()
    }

    rank, probe = request.rank or min(_FIRST_AUTO_RANK, largest), spread_rows(examples.inputs, 128)
    while True:
        spectra = {name: solver.top(rank, l2) for name, solver in solvers.items()}
        if request.l2 is None:
            l2 = likeliest_l2(spectra[request.matrices[0]], rank, count, squared_norm)
        covariances = [Covariance(each, spectra, rank, l2, count) for each in request.estimators]
        if request.rank or all(each.complete for each in spectra.values()):
            break
        error = _relative_error(problem, covariances, probe)
        if error <= request.tolerance:
            break
        if rank == largest:
            warnings.warn(
                f"At rank {rank}, the most that fits in memory, the bounds are still ±{error:.0%}. "
                "Raise memory_gb or choose fewer weights to tighten them.",
                stacklevel=4,
            )
            break
        rank = min(2 * rank, largest)
    _warn_if_unconverged(spectra)
    gradient = torch.zeros_like(network.weights, dtype=torch.float64)
    gradient[network.live] = gradients.mean_row
    return covariances[0], with_penalty(gradients.mean_nll, gradient, network.weights, l2)


def _precision(problem: Problem, surveys: Sequence[Survey], l2: float) -> torch.dtype:
    derivatives, rows = problem.derivatives, max(survey.masses.numel() for survey in surveys)
    small = rows * derivatives.size * min(rows, derivatives.size) <= _SMALL_WORK
    if small or any(survey.largest_eigenvalue > _FLOAT32_CONDITION * l2 for survey in surveys):
        return torch.float64
    return derivatives.dtype


def _relative_error(problem: Problem, covariances: Sequence[Covariance], probe: Inputs) -> float:
    """‖ε‖/‖σ‖ over some training inputs, for the estimator where it is largest."""
    derivatives, likelihood = problem.derivatives, problem.likelihood
    width = likelihood.mean(derivatives.probe_outputs).shape[1]
    quantity = Quantity(likelihood.mean_jacobian, torch.arange(width))
    _, stds = deviations(derivatives, probe, quantity, covariances, problem.chunk_bytes)
    estimate, lower, upper = stds.double().flatten(2).unbind(1)
    return float(((upper - lower).norm(dim=1) / 2 / estimate.norm(dim=1)).nan_to_num().max())


def _warn_if_unconverged(spectra: dict[str, Spectrum]) -> None:
    for name, spectrum in spectra.items():
        if spectrum.residual > TOLERANCE:
            warnings.warn(
                f"The {name} eigenpairs stopped at a relative residual of {spectrum.residual:.1g}, "
                "so the bounds may not hold. Raise memory_gb, or use a float64 model.",
                stacklevel=5,
            )
