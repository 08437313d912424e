"""A function of many rows' means has one gradient g by the weights, and its variance is gᵀΣg.

g is summed over batches, so neither the Jacobian nor the rows' joint covariance is ever formed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch
from torch import Tensor

from sigmahat.core.deployment import Moments, mean_of, raw_outputs, shaped_like
from sigmahat.core.inputs import Inputs, padded
from sigmahat.core.likelihoods import Likelihood, PerPosition
from sigmahat.core.modes import differentiable_rnns, differentiating
from sigmahat.core.network import outputs_for, shaped_outputs
from sigmahat.core.probabilities import LARGEST_STD, saturated_std
from sigmahat.core.progress import progress_bar
from sigmahat.core.rereading import side_by_side
from sigmahat.core.variation import Function, Variation, sketch_unit, sketched
from sigmahat.delta.curvature import Curvature
from sigmahat.delta.deployment import delta_moments
from sigmahat.delta.derivatives import Derivatives, differentiable
from sigmahat.delta.propagation import Quantity, deviations, require_finite
from sigmahat.delta.pushforward import Draws
from sigmahat.delta.rows import as_row
from sigmahat.delta.slopes import Slopes
from sigmahat.delta.subnetwork import Subnetwork

_SKETCH_DRAWS = 64


@dataclass(eq=False)
class DeltaVariation(Variation):
    network: Subnetwork
    curvature: Curvature
    likelihood: Likelihood
    """With the noise of new rows."""
    quantity: Callable[[Inputs], Quantity]
    room: int
    _draws: Draws | None = None

    @differentiating()
    def means(self, batch: Inputs) -> Tensor:
        module = self.network.derivatives(batch).module
        require_finite(raw := outputs_for(module, batch))
        if isinstance(self.likelihood, PerPosition):
            raw = raw.reshape(len(raw), *shaped_outputs(module, batch).shape[1:])
        return mean_of(self.likelihood, raw)

    @differentiating()
    def variance(self, function: Function, inputs: Sequence[Iterable[Inputs]]) -> Tensor:
        slopes = Slopes(function, list(map(self.all_means, inputs)))
        if self.likelihood.classifies and self.curvature.saturates:
            slopes.gains = [
                padded(list(map(partial(self._saturation, columns=columns), batches)))
                for batches, columns in zip(inputs, slopes.used_columns(), strict=True)
            ]
        if slopes.go_by_row():
            variances = [self._of_each_row(inputs, each) for each in slopes.by_row()]
            return torch.stack(variances, 1).view(slopes.shape)
        cost = 32 * self.network.size + 2 * sum(each.nbytes for each in slopes.means)
        with progress_bar("Error bars", slopes.shape.numel(), "values") as bar:
            variances = []
            for some in slopes.of_values(max(1, self.room // cost)):
                gradients = reduce(torch.add, map(self._gradients, inputs, some))
                variances.append(self._variances(gradients))
                bar.update(len(variances[-1]))
        return torch.cat(variances).view(slopes.shape)

    def _variances(self, gradients: Tensor) -> Tensor:
        return self.curvature.variances(gradients).cpu()

    def _chunks(
        self, inputs: Sequence[Iterable[Inputs]], dense: bool = False
    ) -> Iterator[tuple[slice, list[Inputs]]]:
        def most_rows(batch: Inputs) -> int:
            derivatives = self.network.derivatives(batch)
            return derivatives.chunks(1, 32 * derivatives.size * dense, self.room, batch)[0]

        return side_by_side(inputs, most_rows)

    def _gradients(self, batches: Iterable[Inputs], slopes: Tensor) -> Tensor:
        """[values, P], from their derivatives by the means [values, n, …]."""
        total: Tensor | None = None
        for span, (chunk,) in self._chunks([batches]):
            derivatives = self.network.derivatives(chunk)
            module, weights = derivatives.module, derivatives.weights
            if total is None:
                total = weights[0].new_zeros(len(slopes), derivatives.size, dtype=torch.float64)
            with differentiable_rnns(module):
                raw = raw_outputs(module, differentiable(chunk, module), self.likelihood)
            means = mean_of(self.likelihood, raw)
            for gradient, slope in zip(total, slopes[:, span], strict=True):
                if slope.any() and means.requires_grad:
                    parts = _grad(means, weights, _cut_to(means, slope))
                    gradient += as_row(part.to_dense() for part in parts)
        assert total is not None
        return total

    def _of_each_row(self, inputs: Sequence[Iterable[Inputs]], slopes: Sequence[Tensor]) -> Tensor:
        """The variances [n] of values that each depend on their own row of every set."""

        def gradients(chunk: Inputs, slope: Tensor) -> Tensor:
            derivatives = self.network.derivatives(chunk)
            raw, pullback = derivatives.at(chunk)
            means = self.likelihood.mean(raw := raw.clone().requires_grad_())
            if slope.ndim > 2:
                means = means.view(len(raw), *shaped_outputs(derivatives.module, chunk).shape[1:])
            return pullback(_grad(means, [raw], _cut_to(means, slope))[0][None]).dense()[0]

        with progress_bar("Error bars", len(slopes[0]), "rows") as bar:
            variances = []
            for span, chunks in self._chunks(inputs, dense=True):
                rows = reduce(torch.add, map(gradients, chunks, (slope[span] for slope in slopes)))
                variances.append(self._variances(rows))
                bar.update(span.stop - span.start)
        return torch.cat(variances)

    def _saturation(self, batch: Inputs, columns: Tensor | None) -> Tensor:
        """Each probability's σ as `predict` gives it, over its σ along the tangent."""
        quantity, means = replace(self.quantity(batch), is_probability=False), self.means(batch)
        quantity = quantity if columns is None else replace(quantity, columns=columns)
        derivatives = self.network.derivatives(batch)
        raw, stds = deviations(derivatives, batch, quantity, [self.curvature], self.room)
        slope = self.likelihood.noise_variance(raw)[:, quantity.columns]  # p(1 − p)
        linear, gains = stds[0, 0].double(), torch.ones_like(means).flatten(1)
        saturated = saturated_std(slope, linear / slope).clamp_max(LARGEST_STD)
        gains[:, quantity.columns] = (saturated / linear).nan_to_num(1.0, 1.0)
        return shaped_like(means, gains)

    @differentiating()
    def sketch(self, batch: Inputs) -> Tensor:
        derivatives = self.network.derivatives(batch)
        self._draws = self._draws or self.curvature.draws(derivatives, self.room, _SKETCH_DRAWS)
        return torch.cat(
            [self._sketch(derivatives, chunk) for _, (chunk,) in self._chunks([[batch]])]
        )

    def _sketch(self, derivatives: Derivatives, chunk: Inputs) -> Tensor:
        assert self._draws
        module = derivatives.module
        raw, moved = self._draws.moves(module, differentiable(chunk, module), self.likelihood.mean)
        require_finite(raw := raw.detach())
        unit = sketch_unit(self.likelihood, raw)
        return sketched(moved(change) / unit for change in self._draws)

    @differentiating()
    def moments(self, sample: Inputs) -> Moments:
        derivatives, by_draws = self.network.derivatives(sample), self.quantity(sample).by_draws
        draws = self.curvature.draws(derivatives, self.room) if by_draws else None
        return delta_moments(derivatives, self.curvature, self.likelihood, draws, sample)


def _grad(values: Tensor, by: Sequence[Tensor], direction: Tensor) -> Sequence[Tensor]:
    return torch.autograd.grad(values, by, direction, retain_graph=True, materialize_grads=True)


def _cut_to(means: Tensor, slopes: Tensor) -> Tensor:
    """Without the padding that a batch with fewer tokens was given."""
    return slopes[tuple(map(slice, means.shape))].to(means)
