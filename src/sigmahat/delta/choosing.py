"""Which curvature a fit gets: eigenpairs where they are quick and tight, and Kronecker beyond."""

from dataclasses import replace

from sigmahat.core.examples import Batches
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.objective import Objective
from sigmahat.delta.curvature import Curvature
from sigmahat.delta.estimators import EIGENPAIRS, KRONECKER
from sigmahat.delta.fitting import fit_eigenpairs
from sigmahat.delta.kronecker.fitting import fit_kronecker
from sigmahat.delta.kronecker.size import what_is_missing
from sigmahat.delta.problem import Problem
from sigmahat.delta.request import TYPICAL_AUTO_RANK, Request
from sigmahat.delta.subnetwork import Subnetwork

FEW_WEIGHTS = 20_000  # whose whole matrix fits in the default budget
_QUICK, _QUICK_ON_GPU = 1e12, 1e14  # multiply-adds: about half a minute
_LONGEST = 3  # times that, for a K that keeps growing


def settled(
    problem: Problem, request: Request, validation: Batches | None
) -> tuple[Problem, Request]:
    """With the curvature chosen, or left at `auto` for eigenpairs that may yet prove too loose.
    Takes no pass over the data, so whatever it refuses is refused at once."""
    request = replace(request, uneven=problem.is_uneven)
    problem = replace(problem, most_ggn_rows=request.most_ggn_rows(problem))
    missing = what_is_missing(problem, request, validation)
    if request.curvature == "auto":
        request = _chosen(problem, request, not missing)
    if request.curvature != KRONECKER:
        request.require_room(problem, problem.derivatives.dtype)
    elif missing:
        raise ValueError(missing)
    return problem, request


def _chosen(problem: Problem, request: Request, kronecker_serves: bool) -> Request:
    size, quick = problem.derivatives.size, _QUICK if problem.derivatives.is_cpu else _QUICK_ON_GPU
    if request.needs_eigenpairs or size <= FEW_WEIGHTS:
        return replace(request, curvature=EIGENPAIRS)
    work = request.work(problem, TYPICAL_AUTO_RANK)
    if work is not None and not kronecker_serves:  # slow, but they can do with the training rows
        return replace(request, curvature=EIGENPAIRS)
    if work is None or work > quick:
        return replace(request, curvature=KRONECKER)
    return replace(request, most_work=_LONGEST * quick)


def fit_curvature(
    network: Subnetwork, problem: Problem, request: Request, validation: Batches | None
) -> tuple[Likelihood, Curvature, Objective]:
    """For a `settled` request. The likelihood is the one that training saw."""
    problem, held_out = problem.with_noise(), None
    if validation is not None:  # new rows go through the frozen layers too
        whole = network.derivatives(validation.sample.inputs)
        held_out = replace(problem, derivatives=whole, examples=validation)
    arguments = network, problem, request, held_out
    found = None if request.curvature == KRONECKER else fit_eigenpairs(*arguments)
    curvature, objective = found or fit_kronecker(*arguments)
    return problem.likelihood, curvature, objective
