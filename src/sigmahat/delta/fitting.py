"""From a model and its training data to spectra: choose the precision, the routes, K and λ."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sigmahat.core.inputs import Inputs, spread_over, spread_rows
from sigmahat.core.objective import Objective, with_penalty
from sigmahat.core.quick_products import quick_products
from sigmahat.delta import held_out
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.eigenpairs import Eigenpairs
from sigmahat.delta.estimators import REFIT
from sigmahat.delta.evidence import likeliest_l2
from sigmahat.delta.group_sums import GroupSurvey
from sigmahat.delta.heavy_first import HeavyFirst
from sigmahat.delta.hessian import HessianSpectrum
from sigmahat.delta.influence import measure_influence
from sigmahat.delta.linear_model import LinearModel
from sigmahat.delta.outlook import stay_loose
from sigmahat.delta.problem import Problem
from sigmahat.delta.propagation import Quantity, deviations
from sigmahat.delta.refit import covariance_with
from sigmahat.delta.request import LEAST_AUTO_RANK, TYPICAL_AUTO_RANK, Request
from sigmahat.delta.row_matrix import RowMatrix, Survey, survey_ggn, survey_gradients
from sigmahat.delta.spectrum import Spectrum
from sigmahat.delta.subnetwork import Subnetwork

_FIRST_AUTO_RANK = 64
_SMALL_WORK = 10**9  # multiply-adds, for which float64 costs nothing worth saving
_FLOAT32_LIMIT = 8e4  # λ₁/λ up to which float32 rounding moves no σ by more than about 0.5%


def fit_eigenpairs(
    network: Subnetwork, problem: Problem, request: Request, unseen: Problem | None
) -> tuple[Eigenpairs, Objective] | None:
    """The first estimator's covariance holds every spectrum. None if the bounds stay loose, and
    the request leaves the curvature open."""
    derivatives, count = problem.derivatives, problem.count
    with quick_products(derivatives.device):
        gradients, surveys = _surveys(problem, request)
        search = _Search(problem, surveys, request, network, gradients.mean_row)
        found = search.run(_precision(problem, list(surveys.values()), search.first_l2))
        if found.excess and request.curvature == "auto":
            return None
        influence = None
        if request.measures_influence:
            model = search.linear_model(found.spectra)
            influence = measure_influence(problem, model, network.drawn_weights())
    _warn_if_doubtful(found, request.rounding_allowed)
    gradient = torch.zeros_like(network.weights, dtype=torch.float64)
    gradient[network.live] = gradients.mean_row
    sketched = problem.ggn_rows < problem.fisher_rank and "ggn" in found.spectra
    l2 = request.l2 or (influence.l2 if influence and not request.named else found.l2)
    covariance = Covariance(
        request.estimators[0],
        found.spectra,
        found.rank,
        l2,
        count,
        sketched,
        influence,
        request.uneven,
    )
    objective = with_penalty(gradients.mean_nll, gradient, network.weights, l2)
    fitted = Eigenpairs(covariance_with(covariance))
    if influence and unseen:
        variances_for = partial(_variances, unseen, fitted.using(REFIT, None, None))
        fitted = fitted.with_influence(held_out.sized(influence, variances_for, problem, unseen))
    return fitted, objective


def _variances(problem: Problem, curvature: Eigenpairs, inputs: Inputs) -> Tensor:
    derivatives = problem.derivatives
    quantity = Quantity.of(problem.likelihood, derivatives, inputs, curvature.most_rows)
    stds = deviations(derivatives, inputs, quantity, [curvature], problem.chunk_bytes)[1]
    return stds[0, 0].double().square()


def _surveys(problem: Problem, request: Request) -> tuple[Survey, dict[str, Survey]]:
    """That of the gradients, and one for each matrix. Most matrices share the former."""
    matrices, own = request.matrices, {}
    room = request.budget.for_matrix(len(matrices)).for_kept_rows
    grouped = "scatter" in matrices and problem.examples.groups is not None
    if "ggn" in matrices:
        most = request.rows_to_draw(problem)
        own["ggn"] = survey_ggn(problem, 0).thinned(most) if most else survey_ggn(problem, room)
    if "opg" in matrices and request.uneven:
        own["opg"] = survey_gradients(problem, room, as_curvature=True)
    shared = set(matrices) - {"hessian", *own, *["scatter"] * grouped}
    gradients = survey_gradients(problem, room if shared else 0)
    if grouped:
        own["scatter"] = GroupSurvey.of(gradients)
    return gradients, {name: own.get(name, gradients) for name in matrices}


class _Found(NamedTuple):
    spectra: dict[str, Spectrum]
    rank: int
    l2: float
    excess: float
    """The bounds' relative width, if K was free to grow and they are still too wide."""
    rounding: dict[str, float]
    """For each matrix, what float32 adds to the relative residuals."""


@dataclass(frozen=True)
class _Search:
    problem: Problem
    surveys: dict[str, Survey]
    request: Request
    network: Subnetwork
    gradient: Tensor

    @property
    def first_l2(self) -> float:
        """Until it is inferred, λ is what it would be if the data determined just one weight, or
        for `refit` the one that balances the gradient along the weights."""
        network, request = self.network, self.request
        least = 1 / (self.problem.count * (network.squared_norm or 1))
        if request.named:
            return request.l2 or least
        push = -float(self.gradient @ network.weights[network.live].double())
        return max(least, push / (network.squared_norm or 1))

    @property
    def _most_pairs(self) -> int:
        rows = max(survey.masses.numel() for survey in self.surveys.values())
        return min(rows, self.problem.derivatives.size)

    def linear_model(self, spectra: dict[str, Spectrum]) -> LinearModel:
        weights = self.network.weights[self.network.live]
        return LinearModel.at(spectra["ggn"], self.gradient, weights)

    def run(self, dtype: torch.dtype) -> _Found:
        """Grow K until the bounds are tight. Starts again in float64 if it comes to need that."""
        problem, request, l2 = self.problem, self.request, self.first_l2
        request.require_room(problem, dtype)
        largest, allowed = request.largest_rank(problem, dtype), request.rounding_allowed
        solvers = self._solvers(dtype, request.rank or min(TYPICAL_AUTO_RANK, largest))
        rank = request.rank or min(_FIRST_AUTO_RANK, largest)
        widths: dict[int, float] = {}
        while True:
            drafts = {name: solver.draft(rank, l2) for name, solver in solvers.items()}
            l2 = self._l2(drafts, rank)
            rounding = {
                name: 0 if dtype == torch.float64 else solvers[name].rounding(draft, l2, allowed)
                for name, draft in drafts.items()
            }
            if max(rounding.values()) > allowed and self._float64_fits(rank):
                del solvers, drafts  # their memory is needed
                return self.run(torch.float64)
            excess = widths[rank] = self._excess(drafts, rank, l2)
            # With a pair for every row the spectrum would be whole, and leave no doubt.
            may_give_up = excess and request.curvature == "auto" and largest < self._most_pairs
            if may_give_up and stay_loose(widths, drafts.values(), largest, request):
                return _Found(drafts, rank, l2, excess, rounding)
            if rank == largest or not excess:
                spectra = {n: solvers[n].finish(draft, rank, l2) for n, draft in drafts.items()}
                if spectra != drafts:
                    excess = widths[rank] = self._excess(spectra, rank, l2)
                if rank == largest or not excess:
                    return _Found(spectra, rank, l2, excess, rounding)
            rank, drafts, spectra = min(2 * rank, largest), {}, {}

    def _l2(self, spectra: dict[str, Spectrum], rank: int) -> float:
        request, count = self.request, self.problem.count
        if not request.named:
            return self.linear_model(spectra).effective_l2()
        first = spectra[request.matrices[0]]
        return request.l2 or likeliest_l2(first, rank, count, self.network.squared_norm)

    def _solvers(self, dtype: torch.dtype, rank: int) -> dict[str, HessianSpectrum | HeavyFirst]:
        budget = self.request.budget.for_matrix(len(self.surveys))
        centred = "scatter" if self.problem.examples.groups is None else None  # groups already are
        return {
            name: HessianSpectrum(self.problem, dtype, rank, budget)
            if name == "hessian"
            else HeavyFirst(RowMatrix(survey, dtype, name == centred), rank, budget)
            for name, survey in self.surveys.items()
        }

    def _float64_fits(self, rank: int) -> bool:
        needed = self.request.bytes_needed(self.problem, torch.float64, max(rank, LEAST_AUTO_RANK))
        return needed <= self.request.budget.total

    def _excess(self, spectra: dict[str, Spectrum], rank: int, l2: float) -> float:
        request, count = self.request, self.problem.count
        if request.rank or all(each.complete for each in spectra.values()):
            return 0
        covariances = {
            e: Covariance(e, spectra, rank, l2, count, uneven=request.uneven) for e in request.named
        }
        if REFIT in request.estimators:  # its own bounds would take a pass over the data
            effective = self.linear_model(spectra).effective_l2() if request.named else l2
            covariances[REFIT] = Covariance("ggn", spectra, rank, effective, count)
        errors = _relative_errors(self.problem, list(covariances.values()))
        pairs = zip(covariances, errors, strict=True)
        return max((error for e, error in pairs if error > request.tolerance_for(e)), default=0)


def _precision(problem: Problem, surveys: Sequence[Survey], l2: float) -> torch.dtype:
    derivatives, rows = problem.derivatives, max(survey.masses.numel() for survey in surveys)
    small = rows * derivatives.size * min(rows, derivatives.size) <= _SMALL_WORK
    if small or any(survey.largest_eigenvalue > _FLOAT32_LIMIT * l2 for survey in surveys):
        return torch.float64
    return derivatives.dtype


def _relative_errors(problem: Problem, covariances: Sequence[Covariance]) -> list[float]:
    """‖ε‖/‖σ‖ over some training inputs."""
    derivatives, likelihood = problem.derivatives, problem.likelihood
    width = likelihood.mean(derivatives.probe_outputs).shape[1]
    columns = spread_over(width, width if width <= 128 else 32)
    quantity = Quantity(likelihood.mean, likelihood.mean_jacobian, columns)
    probe = spread_rows(problem.examples.sample.inputs, 128 if width <= 128 else 32)
    curvatures = list(map(Eigenpairs, covariances))
    _, stds = deviations(derivatives, probe, quantity, curvatures, problem.chunk_bytes)
    estimate, lower, upper = stds.double().flatten(2).unbind(1)
    return ((upper - lower).norm(dim=1) / 2 / estimate.norm(dim=1)).nan_to_num().tolist()


def _warn_if_doubtful(found: _Found, allowed: float) -> None:
    doubts = []
    if found.excess:
        doubts.append(
            f"At rank {found.rank}, the most that fits in memory, the bounds are still "
            f"±{found.excess:.0%}. Raise memory_gb or choose fewer weights to tighten them, or "
            "pass validation= and curvature='kronecker'."
        )
    for name, spectrum in found.spectra.items():
        if (residual := max(spectrum.residual, found.rounding[name])) > 2 * allowed:
            doubts.append(
                f"The {name} eigenpairs stopped at a relative residual of {residual:.1g}, "
                "so the bounds may not hold. Raise memory_gb, or use a float64 model."
            )
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=6)
