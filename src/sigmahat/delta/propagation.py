"""Carry the weights' covariance to the outputs: σ² = diag(F Σ Fᵀ), in one pass for many Σ."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sigmahat.core.choices import require_choice
from sigmahat.core.inputs import Inputs, row_count, spans, take_rows
from sigmahat.core.likelihoods import Likelihood, PerPosition, unit_rows
from sigmahat.core.probabilities import LARGEST_STD, saturated_std
from sigmahat.core.progress import progress_bar
from sigmahat.core.quick_products import quick_products
from sigmahat.delta.curvature import Curvature
from sigmahat.delta.derivatives import Derivatives, Pullback
from sigmahat.delta.pushforward import pushed_forward
from sigmahat.delta.row_matrix import column_grid

_MOST_ROWS_AT_POSITIONS = 256  # outputs at many positions also make each row cost more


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

    @classmethod
    def of(
        cls,
        family: Likelihood,
        derivatives: Derivatives,
        inputs: Inputs,
        most_rows: int,
        outputs: Sequence[int] | None = None,
        scale: str = "probability",
    ) -> "Quantity":
        """The mean, or the raw outputs. Up to `most_rows` columns get a Jacobian row each."""
        require_choice("scale", scale, ("probability", "logit"))
        width = family.mean(derivatives.outputs_like(inputs)).shape[1]
        columns = (
            torch.arange(width) if outputs is None else torch.as_tensor(outputs).flatten().cpu()
        )
        whole = columns.dtype in (torch.int32, torch.int64)
        if not (whole and len(columns) and 0 <= columns.min() <= columns.max() < width):
            raise ValueError(f"outputs must list numbers from 0 to {width - 1}, not {outputs}.")
        if isinstance(family, PerPosition):
            most_rows = min(most_rows, _MOST_ROWS_AT_POSITIONS)
        by_draws = len(columns) > most_rows
        if scale == "logit":
            return cls(torch.clone, unit_rows, columns.long(), False, by_draws)
        return cls(family.mean, family.mean_jacobian, columns.long(), family.classifies, by_draws)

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


def jacobian_chunks(
    derivatives: Derivatives, inputs: Inputs, quantity: Quantity, size: int, at_once: int
) -> Iterator[Chunk]:
    """Of `size` examples and `at_once` columns."""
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
    curvatures: Sequence[Curvature],
    room: int,
) -> tuple[Tensor, Tensor]:
    """Raw outputs [n, width], and σ with its bounds [curvatures, 3, n, columns], on the CPU."""
    if quantity.by_draws:
        return _deviations_by_draws(derivatives, inputs, quantity, curvatures, room)
    gauge, outputs = type(curvatures[0]).gauge(curvatures, derivatives), {}
    shape = len(curvatures), 3, row_count(inputs), len(quantity.columns)
    stds, sizes = torch.empty(shape, dtype=derivatives.dtype), gauge.chunks(shape[3], room, inputs)
    with quick_products(derivatives.device):
        for chunk in jacobian_chunks(derivatives, inputs, quantity, *sizes):
            unscaled = gauge.deviations(chunk.pullback, chunk.directions, chunk.scales)
            for result, std, curvature in zip(stds, unscaled, curvatures, strict=True):
                scaled = _scaled(std, chunk.scales, quantity, curvature)
                result[:, chunk.examples, chunk.columns] = scaled.mT
            outputs[chunk.examples.start] = chunk.outputs.cpu()
    return torch.cat(list(outputs.values())), stds


def _deviations_by_draws(
    derivatives: Derivatives,
    inputs: Inputs,
    quantity: Quantity,
    curvatures: Sequence[Curvature],
    room: int,
) -> tuple[Tensor, Tensor]:
    count, columns, outputs = row_count(inputs), quantity.columns, []
    draws = [each.draws(derivatives, room // len(curvatures)) for each in curvatures]
    stds = torch.empty(len(curvatures), 1, count, len(columns), dtype=derivatives.dtype)
    size = draws[0].examples_at_once(inputs, room)
    with quick_products(derivatives.device), progress_bar("Error bars", count, "inputs") as bar:
        for span in spans(count, size):
            raw, found = pushed_forward(
                derivatives, take_rows(inputs, span), quantity.function, draws
            )
            require_finite(raw)
            values = quantity.function(raw)[:, columns]
            slopes = (values * (1 - values)).clamp_min(1e-300) if quantity.is_probability else 1
            for result, std, curvature in zip(stds, found[..., columns], curvatures, strict=True):
                result[:, span] = _scaled(
                    (std / slopes)[None], torch.as_tensor(slopes), quantity, curvature
                )
            outputs.append(raw.cpu())
            bar.update(len(raw))
    return torch.cat(outputs), stds.expand(-1, 3, -1, -1)


def _scaled(stds: Tensor, scales: Tensor, quantity: Quantity, curvature: Curvature) -> Tensor:
    """From σ and its bounds [3, R, n] along a chunk's directions to those of the quantity."""
    if not (quantity.is_probability and curvature.saturates):
        return stds * scales
    estimate = saturated_std(scales, stds[0].double())
    # The bounds keep their ratio to σ, which saturation could only shrink.
    return (estimate * (stds / stds[0]).nan_to_num(1.0, 1.0)).clamp_max(LARGEST_STD)


def joint_covariance(
    derivatives: Derivatives, inputs: Inputs, quantity: Quantity, curvature: Curvature, room: int
) -> Tensor:
    """F Σ Fᵀ as [n, columns, n, columns], on the CPU."""
    shape = (row_count(inputs), len(quantity.columns))
    roots = torch.empty(*shape, derivatives.size, dtype=curvature.dtype, device=derivatives.device)
    sizes = derivatives.chunks(shape[1], 24 * derivatives.size, room, inputs)
    with quick_products(derivatives.device):
        for chunk in jacobian_chunks(derivatives, inputs, quantity, *sizes):
            rows = chunk.pullback(chunk.directions).dense().flatten(0, 1)
            root = curvature.root(rows).unflatten(0, chunk.scales.shape)
            stds = root.norm(dim=2)[None]
            factors = _scaled(stds, chunk.scales, quantity, curvature) / stds
            root = root * factors[0, ..., None].nan_to_num()
            roots[chunk.examples, chunk.columns] = root.transpose(0, 1)
    flat = roots.flatten(0, 1)
    return (flat @ flat.T).view(*shape, *shape).to("cpu", derivatives.dtype)
