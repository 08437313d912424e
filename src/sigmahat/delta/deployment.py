"""The Delta method as a module: σ² = fᵀΣf, with Jacobian rows f that follow the inputs."""

from contextlib import suppress
from functools import partial
from warnings import catch_warnings

import torch
from torch import Tensor, nn

from sigmahat.core.closeness import are_close
from sigmahat.core.deployment import (
    Moments,
    in_precision_of,
    label_variance,
    mean_of,
    noise_of,
    raw_outputs,
    root_of,
    shaped_like,
)
from sigmahat.core.inputs import (
    Inputs,
    joined,
    map_inputs,
    probe_of,
    row_count,
    spans,
    take_rows,
    tensors_in,
)
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.modes import differentiable_rnns, differentiating, twice_differentiable
from sigmahat.core.network import call, duplicate, trainable
from sigmahat.core.probabilities import smooth_saturated_variance
from sigmahat.delta.curvature import Curvature
from sigmahat.delta.derivatives import Derivatives, differentiable, vectorised
from sigmahat.delta.last_layer import LastLayer, LastLayerByDraws, mean_directions
from sigmahat.delta.pushforward import Draws, summed_squares
from sigmahat.delta.quadratic_forms import QuadraticForm
from sigmahat.delta.rows import as_row

_ROW_FLOATS = 2**24  # of Jacobian rows at once


class DeltaMoments(Moments):
    def __init__(self, linearised: nn.Module, likelihood: Likelihood, saturates: bool) -> None:
        """`linearised` gives the raw outputs; a scale [n, D] for each mean, which for a probability
        is p(1 − p); and each mean's variance over its scale squared."""
        super().__init__()
        self.linearised, self.likelihood = linearised, likelihood
        self.saturates = saturates and likelihood.classifies

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        raw, scales, variance = self.linearised(inputs)
        mean, scales = mean_of(self.likelihood, raw), shaped_like(raw, scales)
        variance = shaped_like(raw, variance.double())
        if not self.saturates:
            return mean, variance * scales.square(), noise_of(self.likelihood, raw)
        variance = smooth_saturated_variance(mean, scales, root_of(variance))
        return mean, variance, label_variance(mean, variance)


class ByAutograd(nn.Module):
    """For any weights of any network. Autograd runs within `forward`, which no tracer follows."""

    def __init__(self, network: nn.Module, likelihood: Likelihood) -> None:
        super().__init__()
        self.network, self.likelihood, self._rows_at_once = network, likelihood, 8

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        if torch.compiler.is_exporting():
            raise ValueError(
                "These error bars need a backward pass, which can't be exported. Fit with "
                "weights='last_layer', where that is an nn.Linear on one vector for each row and "
                "its outputs are the model's, or use an ensemble."
            )
        needs_graph = torch.is_grad_enabled()
        with differentiating():
            inputs, parts = in_precision_of(self.network, inputs), []
            for span in spans(row_count(inputs), self._rows_at_once):
                found = self._for_rows(take_rows(inputs, span), needs_graph)
                parts.append(tuple(each if needs_graph else each.detach() for each in found))
            return joined(parts)

    def _for_rows(self, inputs: Inputs, needs_graph: bool) -> tuple[Tensor, Tensor, Tensor]:
        raise NotImplementedError


class ByRows(ByAutograd):
    def __init__(
        self, network: nn.Module, likelihood: Likelihood, form: QuadraticForm, sample: Inputs
    ) -> None:
        super().__init__(network, likelihood)
        self.form, self._is_vectorised = form, False
        raw = call(network, sample)
        size = sum(weight.numel() for weight in trainable(network).values())
        self._rows_at_once = max(1, _ROW_FLOATS // (size * raw.shape[1]))
        with suppress(RuntimeError, ValueError, TypeError), catch_warnings(action="ignore"):
            self._is_vectorised = self._can_vectorise(sample, raw.detach())

    def _can_vectorise(self, sample: Inputs, raw: Tensor) -> bool:
        """The rows' own derivatives count too: under vmap, layer normalisation's are wrong."""
        directions = mean_directions(self.likelihood, raw)[0][:1].to(raw)
        inputs = map_inputs(lambda x: x.detach().requires_grad_(x.is_floating_point()), sample)
        moving = [each for each in tensors_in(inputs) if each.requires_grad]

        def with_slopes(rows: Tensor) -> list[Tensor]:
            if not (moving and rows.requires_grad):
                return [rows]
            return [rows, *torch.autograd.grad(rows.square().sum(), moving, materialize_grads=True)]

        fresh = partial(in_precision_of, self.network, inputs)
        found = with_slopes(vectorised(self.network, fresh())[1](directions).dense())
        expected = with_slopes(self._one_by_one(fresh(), directions, True))
        return all(map(are_close, found, expected))

    def _for_rows(self, inputs: Inputs, needs_graph: bool) -> tuple[Tensor, Tensor, Tensor]:
        with differentiable_rnns(self.network):
            raw = raw_outputs(self.network, inputs, self.likelihood)
        directions, scales = mean_directions(self.likelihood, raw.flatten(1))
        if self._is_vectorised:
            rows = vectorised(self.network, inputs)[1](directions.to(raw)).dense()
        else:
            rows = self._one_by_one(inputs, directions.to(raw), needs_graph)
        return raw, scales, self.form(rows).T

    def _one_by_one(self, inputs: Inputs, directions: Tensor, needs_graph: bool) -> Tensor:
        weights, rows = list(trainable(self.network).values()), []
        options = {"retain_graph": True, "create_graph": needs_graph, "materialize_grads": True}
        for row, own in enumerate(directions.unbind(1)):
            with twice_differentiable(self.network):
                raw = call(self.network, take_rows(inputs, slice(row, row + 1)))[0]
            gradients = (torch.autograd.grad(raw, weights, each, **options) for each in own)
            rows.append(torch.stack([as_row(p.to_dense() for p in parts) for parts in gradients]))
        return torch.stack(rows, 1)


class ByDraws(ByAutograd):
    """For very many outputs, with the draws that `predict` uses."""

    def __init__(self, network: nn.Module, likelihood: Likelihood, draws: Draws) -> None:
        super().__init__(network, likelihood)
        self._draws = draws

    def _for_rows(self, inputs: Inputs, needs_graph: bool) -> tuple[Tensor, Tensor, Tensor]:
        family, raw = self.likelihood, raw_outputs(self.network, inputs, self.likelihood)
        flat, moved = self._draws.moves(self.network, inputs, family.mean, needs_graph)
        variance = summed_squares(map(moved, self._draws))
        scales = family.noise_variance(flat) + 1e-100 if family.classifies else flat.new_ones(())
        return raw, scales.expand_as(variance), variance / scales.square()


def delta_moments(
    derivatives: Derivatives,
    curvature: Curvature,
    likelihood: Likelihood,
    draws: Draws | None,
    sample: Inputs,
) -> Moments:
    network = duplicate(derivatives.module)
    probe = differentiable(probe_of(sample), network)
    linearised: nn.Module
    if draws:
        drawn = LastLayerByDraws.find(network, likelihood, probe)
        linearised = drawn.keep(draws.rows()) if drawn else ByDraws(network, likelihood, draws)
    elif last := LastLayer.find(network, likelihood, probe):
        last.form, linearised = curvature.quadratic_form(), last
    else:
        linearised = ByRows(network, likelihood, curvature.quadratic_form(), probe)
    return DeltaMoments(linearised, likelihood, curvature.saturates)
