"""Carry the weights' covariance to the outputs: σ² = diag(F Σ Fᵀ), in one pass for many Σ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sigmahat.core.examples import Inputs, row_count, spans, take_rows
from sigmahat.core.likelihoods import unit_rows
from sigmahat.core.probabilities import LARGEST_STD, saturated_std
from sigmahat.core.progress import progress_bar
from sigmahat.core.quick_products import quick_products
from sigmahat.delta.covariance import Covariance, Projected
from sigmahat.delta.derivatives import Derivatives, Pullback
from sigmahat.delta.pushforward import Draws, pushed_forward
from sigmahat.delta.row_matrix import column_grid
from sigmahat.delta.rows import mix


@dataclass(frozen=True)
class Quantity:
    """What gets error bars: some columns of a function of the raw outputs."""

    function: Callable[[Tensor], Tensor]
    jacobian: Callable[[Tensor, Tensor], Tensor]
    columns: Tensor
    is_probability: bool = False
    """Then the largest entry of a Jacobian row is p(1 − p), and the rest gives the log-odds'."""
    by_draws: bool = False
    """Whether the columns are too many for a Jacobian row each. There are then no bounds."""

    @property
    def is_raw(self) -> bool:
        return self.jacobian is unit_rows


@dataclass(frozen=True)
class Chunk:
    examples: slice
    columns: slice
    outputs: Tensor
    pullback: Pullback
    directions: Tensor
    """[R, n, width]"""
    scales: Tensor
    """[R, n] in float64. The directions are divided by these, or the tiniest would underflow."""

    def project(
        self, vectors: Mapping[str, Tensor], dtype: torch.dtype
    ) -> tuple[dict[str, Projected], Tensor]:
        """The Jacobian rows as each set of vectors sees them, and each row's direction [R, n]."""
        scales, order = self.scales.sort(dim=0)
        directions = self.directions.take_along_dim(order[..., None], dim=0)
        # Probabilities sum to one, so the likeliest class's row follows from the others.
        weights = -scales[:-1] / scales[-1]
        follows = (
            len(weights) and (mix(directions[:-1], weights) - directions[-1]).abs().max() < 1e-12
        )
        rows = self.pullback(directions[:-1] if follows else directions)
        norms = rows.squared_norms(dtype)
        products = {name: rows.times(each) for name, each in vectors.items()}
        if follows:
            norms = torch.cat([norms, rows.mixed(weights).squared_norms(dtype)])
            products = {name: torch.cat([p, mix(p, weights)]) for name, p in products.items()}
        flat = {name: each.flatten(0, 1) for name, each in products.items()}
        return {name: Projected(norms.flatten(), p, p.square()) for name, p in flat.items()}, order


def jacobian_chunks(
    derivatives: Derivatives, inputs: Inputs, quantity: Quantity, row_bytes: int, room: int
) -> Iterator[Chunk]:
    size, at_once = derivatives.chunks(len(quantity.columns), row_bytes, room, inputs)
    with progress_bar("Error bars", row_count(inputs), "inputs") as bar:
        for span in spans(row_count(inputs), size):
            outputs, pullback = derivatives.at(take_rows(inputs, span))
            require_finite(outputs)
            for part in spans(len(quantity.columns), at_once):
                directions = quantity.jacobian(
                    outputs, column_grid(quantity.columns[part], outputs)
                )
                scales = directions.abs().amax(2).clamp_min(1e-300)
                yield Chunk(span, part, outputs, pullback, directions / scales[..., None], scales)
            bar.update(len(outputs))


def require_finite(outputs: Tensor) -> None:
    if not outputs.isfinite().all():
        raise FloatingPointError(
            "The model gives NaN or infinity. Check that these inputs are scaled like the "
            "training data."
        )


def deviations(
    derivatives: Derivatives,
    inputs: Inputs,
    quantity: Quantity,
    covariances: Sequence[Covariance],
    room: int,
) -> tuple[Tensor, Tensor]:
    """Raw outputs [n, width], and σ with its bounds [covariances, 3, n, columns], on the CPU."""
    if quantity.by_draws:
        return _deviations_by_draws(derivatives, inputs, quantity, covariances, room)
    vectors, outputs = {}, {}
    for name in {name for each in covariances for name in each.matrices}:
        widest = max((c for c in covariances if name in c.matrices), key=lambda c: c.rank)
        vectors[name] = widest.truncated[name].vectors
    dtype, count = covariances[0].inverted.vectors.dtype, row_count(inputs)
    row_bytes = 6 * sum(each.shape[1] for each in vectors.values()) * dtype.itemsize + 1000
    stds = torch.empty(len(covariances), 3, count, len(quantity.columns), dtype=derivatives.dtype)
    with quick_products(derivatives.device):
        for chunk in jacobian_chunks(derivatives, inputs, quantity, row_bytes, room):
            seen, order = chunk.project(vectors, dtype)
            unscaled = torch.stack([covariance.deviations(seen) for covariance in covariances])
            unscaled = unscaled.unflatten(2, order.shape)
            unscaled = unscaled.take_along_dim(order.argsort(dim=0)[None, None], dim=2)
            for result, std, covariance in zip(stds, unscaled, covariances, strict=True):
                scaled = _scaled(std, chunk.scales, quantity, covariance)
                result[:, chunk.examples, chunk.columns] = scaled.mT
            outputs[chunk.examples.start] = chunk.outputs.cpu()
    return torch.cat(list(outputs.values())), stds


def _deviations_by_draws(
    derivatives: Derivatives,
    inputs: Inputs,
    quantity: Quantity,
    covariances: Sequence[Covariance],
    room: int,
) -> tuple[Tensor, Tensor]:
    count, columns, outputs = row_count(inputs), quantity.columns, []
    draws = [Draws(each, derivatives, room // len(covariances)) for each in covariances]
    stds = torch.empty(len(covariances), 1, count, len(columns), dtype=derivatives.dtype)
    size = derivatives.chunks(1, 2 * derivatives.activation_bytes, room, inputs)[0]
    with quick_products(derivatives.device), progress_bar("Error bars", count, "inputs") as bar:
        for span in spans(count, size):
            raw, found = pushed_forward(
                derivatives, take_rows(inputs, span), quantity.function, draws
            )
            require_finite(raw)
            values = quantity.function(raw)[:, columns]
            slopes = (values * (1 - values)).clamp_min(1e-300) if quantity.is_probability else 1
            for result, std, covariance in zip(stds, found[..., columns], covariances, strict=True):
                result[:, span] = _scaled(
                    (std / slopes)[None], torch.as_tensor(slopes), quantity, covariance
                )
            outputs.append(raw.cpu())
            bar.update(len(raw))
    return torch.cat(outputs), stds.expand(-1, 3, -1, -1)


def _scaled(stds: Tensor, scales: Tensor, quantity: Quantity, covariance: Covariance) -> Tensor:
    """From σ and its bounds [3, R, n] along a chunk's directions to those of the quantity."""
    if not (quantity.is_probability and covariance.saturates):
        return stds * scales
    estimate = saturated_std(scales, stds[0].double())
    # The bounds keep their ratio to σ, which saturation could only shrink.
    return (estimate * (stds / stds[0]).nan_to_num(1.0, 1.0)).clamp_max(LARGEST_STD)


def joint_covariance(
    derivatives: Derivatives, inputs: Inputs, quantity: Quantity, covariance: Covariance, room: int
) -> Tensor:
    """F Σ Fᵀ as [n, columns, n, columns], on the CPU."""
    shape = (row_count(inputs), len(quantity.columns))
    roots = covariance.inverted.vectors.new_empty(*shape, derivatives.size)
    with quick_products(derivatives.device):
        for chunk in jacobian_chunks(derivatives, inputs, quantity, 24 * derivatives.size, room):
            rows = chunk.pullback(chunk.directions).dense().flatten(0, 1)
            root = covariance.root(rows).unflatten(0, chunk.scales.shape)
            stds = root.norm(dim=2)[None]
            factors = _scaled(stds, chunk.scales, quantity, covariance) / stds
            root = root * factors[0, ..., None].nan_to_num()
            roots[chunk.examples, chunk.columns] = root.transpose(0, 1)
    flat = roots.flatten(0, 1)
    return (flat @ flat.T).view(*shape, *shape).to("cpu", derivatives.dtype)
