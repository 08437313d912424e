"""From a model and its training data to spectra: choose the precision, the routes, K and λ."""

import warnings
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from sigmahat.core.examples import Examples, spread_rows
from sigmahat.core.likelihoods import Gaussian, Likelihood
from sigmahat.core.network import outputs_for
from sigmahat.core.objective import Objective, with_penalty
from sigmahat.delta.budget import Budget
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.eigensolver import TOLERANCE, least_vectors
from sigmahat.delta.estimators import ESTIMATORS
from sigmahat.delta.evidence import likeliest_l2
from sigmahat.delta.heavy_first import HeavyFirst
from sigmahat.delta.hessian import HessianSpectrum
from sigmahat.delta.propagation import Quantity, deviations
from sigmahat.delta.row_matrix import Problem, RowMatrix, Survey, survey_ggn, survey_gradients
from sigmahat.delta.row_spectrum import route_costs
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

    def largest_rank(self, problem: Problem, dtype: torch.dtype) -> int:
        """The most that fits in the budget. Refuses the job if that is less than was asked for."""
        derivatives, count = problem.derivatives, len(problem.examples)
        size, row = derivatives.size, sum(map(sum, derivatives.layout))

        def floats(matrix: str, rank: int) -> int:
            if matrix == "hessian":
                return least_vectors(rank, size) * size
            per_example = (
                problem.likelihood.fisher_rank(derivatives.width) if matrix == "ggn" else 1
            )
            costs = route_costs(count * per_example, size, row, rank)
            return min(cost.held + cost.solver for cost in costs.values())

        def needed(rank: int) -> int:
            most = max(floats(matrix, rank) for matrix in self.matrices)
            return self.budget.needed_for(most * dtype.itemsize, len(self.matrices))

        largest, rank = (
            bisect_right(range(1, size + 1), self.budget.total, key=needed),
            self.rank or 16,
        )
        lower = f"lower rank to {largest}, " if largest else ""
        way_out = f"{lower}choose fewer weights (weights='last_layer')"
        self.budget.require(needed(rank), f"Rank {rank} with {size:,} weights", way_out)
        return largest


def fit_covariance(
    network: Subnetwork, examples: Examples, likelihood: Likelihood, request: Request
) -> tuple[Likelihood, Covariance, Objective]:
    """The likelihood has its noise. The first estimator's covariance holds every spectrum."""
    derivatives, count, budget = network.derivatives(examples.inputs), len(examples), request.budget
    problem = Problem(derivatives, examples, likelihood, budget.for_chunks)
    request.largest_rank(problem, derivatives.dtype)  # refuse before the first pass
    if likelihood.needs_noise:
        means = outputs_for(derivatives.module, examples.inputs)
        problem = replace(problem, likelihood=Gaussian.from_residuals(means, examples.targets))
    gradients = survey_gradients(problem)
    surveys = {n: survey_ggn(problem) if n == "ggn" else gradients for n in request.matrices}
    squared_norm = network.squared_norm
    # Until it is inferred, λ is what it would be if the data determined just one weight.
    l2 = request.l2 or 1 / (count * (squared_norm or 1))
    dtype = _precision(problem, list(surveys.values()), l2)
    largest = request.largest_rank(problem, dtype)
    planned, room = (
        request.rank or min(_TYPICAL_AUTO_RANK, largest),
        budget.for_matrix(len(surveys)),
    )
    solvers = {
        name: HessianSpectrum(problem, dtype, room)
        if name == "hessian"
        else HeavyFirst(RowMatrix(survey, dtype, centred=name == "scatter"), planned, room)
        for name, survey in surveys.items()
    }

    def excess(spectra: dict[str, Spectrum], rank: int, l2: float) -> float:
        """The bounds' relative width, if K is free to grow and they are too wide."""
        if request.rank or all(each.complete for each in spectra.values()):
            return 0
        error = _relative_error(
            problem, [Covariance(e, spectra, rank, l2, count) for e in request.estimators]
        )
        return error if error > request.tolerance else 0

    rank = request.rank or min(_FIRST_AUTO_RANK, largest)
    while True:
        spectra = {name: solver.draft(rank, l2) for name, solver in solvers.items()}
        if request.l2 is None:
            l2 = likeliest_l2(spectra[request.matrices[0]], rank, count, squared_norm)
        if rank == largest or not excess(spectra, rank, l2):
            spectra = {n: solvers[n].finish(draft, rank, l2) for n, draft in spectra.items()}
            if not (error := excess(spectra, rank, l2)) or rank == largest:
                break
        rank, spectra = min(2 * rank, largest), {}
    if error:
        warnings.warn(
            f"At rank {rank}, the most that fits in memory, the bounds are still ±{error:.0%}. "
            "Raise memory_gb or choose fewer weights to tighten them.",
            stacklevel=4,
        )
    _warn_if_unconverged(spectra)
    gradient = torch.zeros_like(network.weights, dtype=torch.float64)
    gradient[network.live] = gradients.mean_row
    covariance = Covariance(request.estimators[0], spectra, rank, l2, count)
    objective = with_penalty(gradients.mean_nll, gradient, network.weights, l2)
    return problem.likelihood, covariance, objective


def _precision(problem: Problem, surveys: Sequence[Survey], l2: float) -> torch.dtype:
    derivatives, rows = problem.derivatives, max(survey.masses.numel() for survey in surveys)
    small = rows * derivatives.size * min(rows, derivatives.size) <= _SMALL_WORK
    if small or any(survey.largest_eigenvalue > _FLOAT32_CONDITION * l2 for survey in surveys):
        return torch.float64
    return derivatives.dtype


def _relative_error(problem: Problem, covariances: Sequence[Covariance]) -> float:
    """‖ε‖/‖σ‖ over some training inputs, for the estimator where it is largest."""
    derivatives, likelihood = problem.derivatives, problem.likelihood
    width = likelihood.mean(derivatives.probe_outputs).shape[1]
    quantity = Quantity(likelihood.mean_jacobian, torch.arange(width))
    probe = spread_rows(problem.examples.inputs, 128)
    _, stds = deviations(derivatives, probe, quantity, covariances, problem.chunk_bytes)
    estimate, lower, upper = stds.double().flatten(2).unbind(1)
    return float(((upper - lower).norm(dim=1) / 2 / estimate.norm(dim=1)).nan_to_num().max())


def _warn_if_unconverged(spectra: dict[str, Spectrum]) -> None:
    for name, spectrum in spectra.items():
        if spectrum.residual > 2 * TOLERANCE:
            warnings.warn(
                f"The {name} eigenpairs stopped at a relative residual of {spectrum.residual:.1g}, "
                "so the bounds may not hold. Raise memory_gb, or use a float64 model.",
                stacklevel=5,
            )
