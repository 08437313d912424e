"""The Hessian of the mean loss, known by its products H·v = ∇(∇C·v), or formed if it is small."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sigmahat.core.examples import Examples
from sigmahat.core.loss import BatchLoss
from sigmahat.core.modes import differentiable_rnns
from sigmahat.core.network import call, duplicate, outputs_for, trainable
from sigmahat.delta.budget import MatrixBudget
from sigmahat.delta.derivatives import differentiable
from sigmahat.delta.eigensolver import Eigensolver, Operator, least_vectors
from sigmahat.delta.problem import Problem
from sigmahat.delta.rows import as_weights
from sigmahat.delta.second_derivatives import QuickSecondDerivatives
from sigmahat.delta.spectrum import Spectrum
from sigmahat.delta.tape import UnsupportedError
from sigmahat.delta.unit_hessian import hessian_by_units, is_quicker_by_units

_CHUNK_BYTES = 2**26


class HessianSpectrum:
    def __init__(
        self, problem: Problem, dtype: torch.dtype, planned_rank: int, budget: MatrixBudget
    ) -> None:
        derivatives = problem.derivatives
        # Unlike Σ rᵀr, the Hessian is only as accurate as the arithmetic inside the network.
        self._problem, self._module = problem, duplicate(derivatives.module).to(dtype)
        try:
            outputs_for(self._module, derivatives.probe)
        except RuntimeError:  # its forward insists on its own precision
            self._module = derivatives.module
        self._weights = list(trainable(self._module).values())
        size, room = derivatives.size, budget.total
        operator = Operator(size, dtype, derivatives.device, self.times, block=16)
        # Beside the matrix, there must be room for any rank that the search may come to.
        fits = (size + least_vectors(size, size)) * size * dtype.itemsize <= room
        if fits and is_quicker_by_units(problem, planned_rank):
            matrix = self._whole(dtype)
            if matrix is not None:
                operator, room = Operator.of(matrix, planned_rank), room - matrix.nbytes
        self._solver = Eigensolver(operator, room)

    def _whole(self, dtype: torch.dtype) -> Tensor | None:
        """The matrix itself, if it can be formed and its product with a vector proves right."""
        try:
            matrix = hessian_by_units(self._problem, self._weights, self._loss).to(dtype)
        except (UnsupportedError, RuntimeError):  # products will then work, or say what is wrong
            return None
        noise = torch.randn(1, len(matrix), generator=torch.Generator().manual_seed(0)).to(matrix)
        true, tolerance = self.times(noise), torch.finfo(self._weights[0].dtype).eps ** 0.5
        return matrix if (noise @ matrix - true).norm() <= tolerance * true.norm() else None

    def draft(self, rank: int, l2: float) -> Spectrum:
        size = self._problem.derivatives.size
        values, vectors, residual, lowest = self._solver.top(min(rank, size), l2)
        values = values.double().cpu().clamp_min(0)
        return Spectrum(values, vectors, rank >= size, residual=residual, lowest=lowest)

    def rounding(self, draft: Spectrum, l2: float, allowed: float) -> float:
        return draft.rounding(l2)

    def finish(self, draft: Spectrum, rank: int, l2: float) -> Spectrum:
        return draft

    def times(self, vectors: Tensor) -> Tensor:
        try:
            return self._times(vectors)
        except NotImplementedError as error:
            raise ValueError(
                f"torch has no second derivative for a layer of this model: {error} Use an "
                "estimator that needs none, such as 'ggn', or leave that layer out of weights=."
            ) from error

    def _times(self, vectors: Tensor) -> Tensor:
        problem, product = self._problem, torch.zeros_like(vectors)
        results, tangents = as_weights(product, self._weights), []
        for weight, rows in zip(self._weights, as_weights(vectors, self._weights), strict=True):
            tangents.append([torch.empty_like(weight).copy_(row) for row in rows])  # in its layout
        per_example = 8 * problem.derivatives.activation_bytes
        size = max(1, min(problem.chunk_bytes, _CHUNK_BYTES) // per_example)
        for _, batch in problem.examples.batches(size):
            gradient = self._gradient(batch)
            curved = [i for i, part in enumerate(gradient) if part.requires_grad]
            for row in range(len(vectors)) if curved else ():
                parts = torch.autograd.grad(
                    [gradient[i] for i in curved],
                    self._weights,
                    [tangents[i][row] for i in curved],
                    retain_graph=True,
                    materialize_grads=True,
                )
                for result, part in zip(results, parts, strict=True):
                    result[row] += part
        return product

    def _gradient(self, batch: Examples) -> tuple[Tensor, ...]:
        loss = self._loss(batch)
        return torch.autograd.grad(loss, self._weights, create_graph=True, materialize_grads=True)

    def _loss(self, batch: Examples) -> Tensor:
        inputs = differentiable(batch.inputs, self._module)
        # The fused attention kernels have no second derivative.
        with (
            sdpa_kernel(SDPBackend.MATH),
            differentiable_rnns(self._module),
            QuickSecondDerivatives(),
        ):
            outputs = call(self._module, inputs)
        return BatchLoss(self._problem.likelihood, outputs, batch).each.sum() / self._problem.count
