"""Carry the weights' covariance to the outputs: σ² = diag(F Σ Fᵀ), in one pass for many Σ."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sigmahat.core.examples import Inputs, row_count, spans, take_rows
from sigmahat.core.progress import progress_bar
from sigmahat.delta.covariance import Covariance, Projected
from sigmahat.delta.derivatives import Derivatives
from sigmahat.delta.row_matrix import column_grid
from sigmahat.delta.rows import Rows


@dataclass(frozen=True)
class Quantity:
    """What gets error bars: some columns of a function of the raw outputs."""

    jacobian: Callable[[Tensor, Tensor], Tensor]
    columns: Tensor


@dataclass(frozen=True)
class Chunk:
    examples: slice
    columns: slice
    outputs: Tensor
    rows: Rows
    scales: Tensor
    """[R, n] in float64. The rows are divided by these, or the tiniest would underflow."""


def jacobian_chunks(
    derivatives: Derivatives, inputs: Inputs, quantity: Quantity, row_bytes: int, room: int
) -> Iterator[Chunk]:
    size, at_once = derivatives.chunks(len(quantity.columns), row_bytes, room)
    with progress_bar("Error bars", row_count(inputs), "inputs") as bar:
        for span in spans(row_count(inputs), size):
            outputs, pullback = derivatives.at(take_rows(inputs, span))
            if not outputs.isfinite().all():
                raise FloatingPointError(
                    "The model gives NaN or infinity. Check that these inputs are scaled like the "
                    "training data."
                )
            for part in spans(len(quantity.columns), at_once):
                directions = quantity.jacobian(
                    outputs, column_grid(quantity.columns[part], outputs)
                )
                scales = directions.abs().amax(2).clamp_min(1e-300)
                yield Chunk(span, part, outputs, pullback(directions / scales[..., None]), scales)
            bar.update(len(outputs))


def deviations(
    derivatives: Derivatives,
    inputs: Inputs,
    quantity: Quantity,
    covariances: Sequence[Covariance],
    room: int,
) -> tuple[Tensor, Tensor]:
    """Raw outputs [n, width], and σ with its bounds [covariances, 3, n, columns], on the CPU."""
    vectors = {}
    for name in {name for each in covariances for name in each.matrices}:
        widest = max((c for c in covariances if name in c.matrices), key=lambda c: c.rank)
        vectors[name] = widest.truncated[name].vectors
    dtype, count = covariances[0].inverted.vectors.dtype, row_count(inputs)
    # A dense layer's product passes through [n, its outputs, K].
    widest_layer = max(len(weight) if weight.ndim > 1 else 1 for weight in derivatives.weights)
    per_vector = 4 + widest_layer // len(quantity.columns)
    row_bytes = per_vector * sum(each.shape[1] for each in vectors.values()) * dtype.itemsize
    outputs = torch.empty(count, derivatives.width, dtype=torch.float64)
    stds = torch.empty(len(covariances), 3, count, len(quantity.columns), dtype=derivatives.dtype)
    for chunk in jacobian_chunks(derivatives, inputs, quantity, row_bytes, room):
        norms = chunk.rows.squared_norms(dtype).flatten()
        products = {name: chunk.rows.times(each).flatten(0, 1) for name, each in vectors.items()}
        seen = {name: Projected(norms, each, each.square()) for name, each in products.items()}
        unscaled = torch.stack([covariance.deviations(seen) for covariance in covariances])
        stds[:, :, chunk.examples, chunk.columns] = (
            unscaled.unflatten(2, chunk.scales.shape) * chunk.scales
        ).mT
        outputs[chunk.examples] = chunk.outputs
    return outputs, stds


def joint_covariance(
    derivatives: Derivatives, inputs: Inputs, quantity: Quantity, covariance: Covariance, room: int
) -> Tensor:
    """F Σ Fᵀ as [n, columns, n, columns], on the CPU."""
    shape = (row_count(inputs), len(quantity.columns))
    roots = covariance.inverted.vectors.new_empty(*shape, derivatives.size)
    for chunk in jacobian_chunks(derivatives, inputs, quantity, 24 * derivatives.size, room):
        root = covariance.root(chunk.rows.dense().flatten(0, 1)).unflatten(0, chunk.scales.shape)
        roots[chunk.examples, chunk.columns] = (root * chunk.scales[..., None]).transpose(0, 1)
    flat = roots.flatten(0, 1)
    return (flat @ flat.T).view(*shape, *shape).to("cpu", derivatives.dtype)
