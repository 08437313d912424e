"""From a model and its training data to Kronecker curvature.

A diagonal is a mean over examples, and σ is a sum over all of it, so σ settles long before the
entries do. Rows are therefore drawn in rounds, each as large as all before it, until σ stays put.
"""

import torch
from torch import Tensor

from sigmahat.core.inputs import spread_over
from sigmahat.core.objective import Objective
from sigmahat.core.quick_products import quick_products
from sigmahat.delta.estimators import REFIT
from sigmahat.delta.kronecker import size
from sigmahat.delta.kronecker.basis import Bases
from sigmahat.delta.kronecker.curvature import Kronecker, Settings
from sigmahat.delta.kronecker.gauge import Squares
from sigmahat.delta.kronecker.measuring import Passes, Sample
from sigmahat.delta.kronecker.survey import Sampler, Survey
from sigmahat.delta.problem import Problem
from sigmahat.delta.request import Request
from sigmahat.delta.subnetwork import Subnetwork

_TOLERANCE = 0.05  # the approximation's own error is several times that
_LEAST_ROUND, _PROBE_ROWS = 64, 8
_QUICK = 2 * 10**9  # multiply-adds in the forward passes of a round that is not worth shortening
_WORK_PER_BYTE = 30  # of the activations, in a typical convolution or layer over tokens


def fit_kronecker(
    network: Subnetwork, problem: Problem, request: Request, held_out: Problem | None
) -> tuple[Kronecker, Objective]:
    derivatives, matrices = problem.derivatives, request.matrices
    if REFIT in request.estimators and problem.is_uneven and "scatter" not in matrices:
        matrices = [*matrices, "scatter"]
    held = (len(matrices) + 1 + problem.is_uneven) * derivatives.size * derivatives.dtype.itemsize
    job = f"Kronecker curvature for {derivatives.size:,} weights"
    request.budget.require(held * 8 // 7, job, "choose fewer weights")
    quick_rows = _QUICK // (derivatives.size + _WORK_PER_BYTE * derivatives.activation_bytes)
    sketched = 1 < problem.fisher_rank > quick_rows / len(problem.examples)
    passes = Passes(problem, sorted(matrices), sketched)
    with quick_products(derivatives.device):
        survey = Survey.of(problem, passes.signs)
        fit = _Fit(passes, survey, request, network.squared_norm, held_out is not None)
        curvature = fit.run(max(_LEAST_ROUND, quick_rows))
        if request.measures_influence:
            curvature = size.sized(curvature, problem, survey, held_out)
    return curvature, Objective(survey.mean_nll + curvature.l2 / 2 * network.squared_norm, None)


class _Fit:
    def __init__(
        self, passes: Passes, survey: Survey, request: Request, norm: float, is_sized: bool
    ) -> None:
        self._passes, self._survey, self._request = passes, survey, request
        self._problem, self._norm = passes.problem, norm
        self._shape_alone = is_sized and not request.named

    def run(self, first: int) -> Kronecker:
        passes, like = self._passes, self._problem.derivatives.weights[0]
        rows = Sampler(self._survey, None, passes.generator)
        few = first // 2  # any basis is valid, and the top of a good one shows early
        bases = passes.bases(rows.all() if rows.count < 4 * first else rows.drawn(few, few))
        totals = {
            name: [like.new_zeros(basis.shape.matrices) for basis in bases.each]
            for name in passes.matrices
        }

        def add(sample: Sample, kept: float) -> None:
            for diagonal in (each for some in totals.values() for each in some):
                diagonal.mul_(kept)
            passes.add_diagonals(totals, bases, sample)

        units = Sampler(self._survey, self._problem.examples.groups, passes.generator)
        drawn, total, before = 0, first, None
        while 2 * max(total, 2 * first) <= units.count:
            add(units.drawn(total - drawn, total), drawn / total)
            stds = self._probed(curvature := self._curvature(bases, totals, total))
            if before is not None and self._is_settled(stds / before):
                return curvature
            drawn, total, before = total, 2 * total, stds
        add(units.all(), 0)
        return self._curvature(bases, totals, units.count)

    def _curvature(self, bases: Bases, diagonals: dict[str, list[Tensor]], rows: int) -> Kronecker:
        request, problem, sketched = self._request, self._problem, self._passes.sketched
        settings = Settings(request.estimators[0], 1.0, problem.count, rows, sketched)
        curvature = Kronecker(bases, diagonals, settings)

        def likeliest(estimator: str) -> float:
            return curvature.changed(estimator=estimator).likeliest_l2(self._norm)

        own = size.L2_PER_LIKELIEST * likeliest(REFIT) if request.measures_influence else None
        l2 = request.l2 or (likeliest(request.named[0]) if request.named else own)
        measured = problem.is_uneven and "scatter" in diagonals
        ratio = None if measured else self._survey.scatter_per_curvature
        return curvature.changed(l2=l2, refit_l2=own, scatter_per_curvature=ratio)

    def _probed(self, curvature: Kronecker) -> Tensor:
        """σ [estimators, rows] of a few rows, each along a direction of its own."""
        problem, derivatives = self._problem, self._problem.derivatives
        each = [curvature.changed(estimator=e).variance_of for e in self._request.estimators]
        gauge, generator = Squares(curvature.bases, each, derivatives), torch.Generator()
        rows, found = spread_over(len(problem.examples), _PROBE_ROWS), []
        generator.manual_seed(0)
        for _, loss, pullback in problem.losses(
            gauge.chunks(1, problem.chunk_bytes, derivatives.probe)[0], rows
        ):
            direction = torch.randn(loss.outputs.shape, generator=generator).to(loss.outputs)
            found.append(gauge.variances(pullback, direction[None])[:, 0])
        return torch.cat(found, dim=1).sqrt()

    def _is_settled(self, ratios: Tensor) -> bool:
        changes = ratios.log().nan_to_num()
        if self._shape_alone:  # held-out rows will set the size
            changes -= changes.mean()
        return bool(
            changes.square().mean(1).sqrt().max() <= (self._request.tolerance or _TOLERANCE)
        )
