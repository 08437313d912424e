"""From a model and its training data to spectra: choose the precision, the routes, K and λ."""

import warnings
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from sigmahat.core.examples import Examples, spread_rows
from sigmahat.core.likelihoods import Gaussian, Likelihood
from sigmahat.core.network import outputs_for
from sigmahat.core.objective import Objective, with_penalty
from sigmahat.core.quick_products import quick_products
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
_LEAST_AUTO_RANK = 16
_FLOAT32_LIMIT = 8e4  # λ₁/λ up to which float32 rounding moves no σ by more than about 0.5%


@dataclass(frozen=True)
class Request:
    estimators: Sequence[str]
    """Empty to choose one."""
    rank: int | None
    """None to grow it until the bounds are within `tolerance`."""
    l2: float | None
    """None to infer it."""
    tolerance: float
    budget: Budget
    may_sketch: bool

    @property
    def matrices(self) -> list[str]:
        return list(dict.fromkeys(name for e in self.estimators for name in ESTIMATORS[e]))

    def bytes_needed(self, problem: Problem, dtype: torch.dtype, rank: int) -> int:
        derivatives, size = problem.derivatives, problem.derivatives.size

        def floats(matrix: str) -> int:
            if matrix == "hessian":
                return least_vectors(rank, size) * size
            rows = len(problem.examples) * (problem.ggn_rows if matrix == "ggn" else 1)
            costs = route_costs(rows, size, derivatives.row_floats, rank)
            return min(cost.held + cost.solver for cost in costs.values())

        most = max(map(floats, self.matrices))
        return self.budget.needed_for(most * dtype.itemsize, len(self.matrices))

    def largest_rank(self, problem: Problem, dtype: torch.dtype) -> int:
        """The most that fits in the budget."""
        ranks = range(1, problem.derivatives.size + 1)
        return bisect_right(
            ranks, self.budget.total, key=lambda rank: self.bytes_needed(problem, dtype, rank)
        )

    def require_room(self, problem: Problem, dtype: torch.dtype) -> None:
        rank, largest = self.rank or _LEAST_AUTO_RANK, self.largest_rank(problem, dtype)
        lower = f"lower rank to {largest}, " if largest else ""
        self.budget.require(
            self.bytes_needed(problem, dtype, rank),
            f"Rank {rank} with {problem.derivatives.size:,} weights",
            f"{lower}choose fewer weights (weights='last_layer')",
        )


def fit_covariance(
    network: Subnetwork, examples: Examples, likelihood: Likelihood, request: Request
) -> tuple[Likelihood, Covariance, Objective]:
    """The likelihood has its noise. The first estimator's covariance holds every spectrum."""
    derivatives, count, budget = network.derivatives(examples.inputs), len(examples), request.budget
    problem = Problem(derivatives, examples, likelihood, budget.for_chunks, request.may_sketch)
    if not request.estimators:
        # The GGN is nearer the bootstrap in shape and size, but has a row per class and example.
        quick = request.may_sketch or problem.affordable_rows == problem.fisher_rank
        request = replace(request, estimators=["ggn" if quick else "opg"])
    request.require_room(problem, derivatives.dtype)  # before the first pass
    if likelihood.needs_noise:
        means = outputs_for(derivatives.module, examples.inputs)
        problem = replace(problem, likelihood=Gaussian.from_residuals(means, examples.targets))
    with quick_products(derivatives.device):
        room = budget.for_matrix(len(request.matrices)).for_kept_rows
        uses_gradients = not {"opg", "scatter"}.isdisjoint(request.matrices)
        gradients = survey_gradients(problem, room if uses_gradients else 0)
        surveys = {
            name: survey_ggn(problem, room) if name == "ggn" else gradients
            for name in request.matrices
        }
        search = _Search(problem, surveys, request, network.squared_norm)
        found = search.run(_precision(problem, list(surveys.values()), search.first_l2))
    _warn_if_doubtful(found)
    gradient = torch.zeros_like(network.weights, dtype=torch.float64)
    gradient[network.live] = gradients.mean_row
    sketched = problem.ggn_rows < problem.fisher_rank and "ggn" in found.spectra
    covariance = Covariance(
        request.estimators[0], found.spectra, found.rank, found.l2, count, sketched
    )
    objective = with_penalty(gradients.mean_nll, gradient, network.weights, found.l2)
    return problem.likelihood, covariance, objective


class _Found(NamedTuple):
    spectra: dict[str, Spectrum]
    rank: int
    l2: float
    excess: float
    """The bounds' relative width, if K was free to grow and they are still too wide."""


@dataclass(frozen=True)
class _Search:
    problem: Problem
    surveys: dict[str, Survey]
    request: Request
    squared_norm: float

    @property
    def first_l2(self) -> float:
        """Until it is inferred, λ is what it would be if the data determined just one weight."""
        return self.request.l2 or 1 / (len(self.problem.examples) * (self.squared_norm or 1))

    def run(self, dtype: torch.dtype) -> _Found:
        """Grow K until the bounds are tight. Starts again in float64 if it comes to need that."""
        problem, request, l2 = self.problem, self.request, self.first_l2
        request.require_room(problem, dtype)
        largest = request.largest_rank(problem, dtype)
        solvers = self._solvers(dtype, request.rank or min(_TYPICAL_AUTO_RANK, largest))
        rank = request.rank or min(_FIRST_AUTO_RANK, largest)
        while True:
            drafts = {name: solver.draft(rank, l2) for name, solver in solvers.items()}
            if request.l2 is None:
                count = len(problem.examples)
                l2 = likeliest_l2(drafts[request.matrices[0]], rank, count, self.squared_norm)
            if dtype != torch.float64 and self._wants_float64(drafts, rank, l2):
                del solvers, drafts  # their memory is needed
                return self.run(torch.float64)
            excess = self._excess(drafts, rank, l2)
            if rank == largest or not excess:
                spectra = {n: solvers[n].finish(draft, rank, l2) for n, draft in drafts.items()}
                if spectra != drafts:
                    excess = self._excess(spectra, rank, l2)
                if rank == largest or not excess:
                    return _Found(spectra, rank, l2, excess)
            rank, drafts, spectra = min(2 * rank, largest), {}, {}

    def _solvers(self, dtype: torch.dtype, rank: int) -> dict[str, HessianSpectrum | HeavyFirst]:
        budget = self.request.budget.for_matrix(len(self.surveys))
        return {
            name: HessianSpectrum(self.problem, dtype, budget)
            if name == "hessian"
            else HeavyFirst(RowMatrix(survey, dtype, centred=name == "scatter"), rank, budget)
            for name, survey in self.surveys.items()
        }

    def _wants_float64(self, spectra: dict[str, Spectrum], rank: int, l2: float) -> bool:
        needed = self.request.bytes_needed(self.problem, torch.float64, max(rank, _LEAST_AUTO_RANK))
        coarse = any(each.rounding(l2) > TOLERANCE for each in spectra.values())
        return coarse and needed <= self.request.budget.total

    def _excess(self, spectra: dict[str, Spectrum], rank: int, l2: float) -> float:
        request, count = self.request, len(self.problem.examples)
        if request.rank or all(each.complete for each in spectra.values()):
            return 0
        covariances = [Covariance(e, spectra, rank, l2, count) for e in request.estimators]
        error = _relative_error(self.problem, covariances)
        return error if error > request.tolerance else 0


def _precision(problem: Problem, surveys: Sequence[Survey], l2: float) -> torch.dtype:
    derivatives, rows = problem.derivatives, max(survey.masses.numel() for survey in surveys)
    small = rows * derivatives.size * min(rows, derivatives.size) <= _SMALL_WORK
    if small or any(survey.largest_eigenvalue > _FLOAT32_LIMIT * l2 for survey in surveys):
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


def _warn_if_doubtful(found: _Found) -> None:
    doubts = []
    if found.excess:
        doubts.append(
            f"At rank {found.rank}, the most that fits in memory, the bounds are still "
            f"±{found.excess:.0%}. Raise memory_gb or choose fewer weights to tighten them."
        )
    for name, spectrum in found.spectra.items():
        rounding = 0 if spectrum.vectors.dtype == torch.float64 else spectrum.rounding(found.l2)
        if (residual := max(spectrum.residual, rounding)) > 2 * TOLERANCE:
            doubts.append(
                f"The {name} eigenpairs stopped at a relative residual of {residual:.1g}, "
                "so the bounds may not hold. Raise memory_gb, or use a float64 model."
            )
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=5)
