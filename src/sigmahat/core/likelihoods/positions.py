"""A class for each pixel or token: one likelihood, applied at every position."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.likelihoods.base import Likelihood, unit_rows
from sigmahat.core.likelihoods.built_in import BuiltIn


@dataclass(frozen=True)
class PerPosition(BuiltIn):
    """An example's loss is the sum over its positions, of which any batch may have any number.
    Outputs come flattened, and targets keep their own shape."""

    each: Likelihood
    channels: int
    """Outputs for each position."""
    channels_last: bool
    axes: int
    """Of an example's outputs."""
    classifies = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.each.name

    def apart(self, values: Tensor) -> Tensor:
        """From [..., width] to [..., positions, channels]."""
        if self.channels_last:
            return values.unflatten(-1, (-1, self.channels))
        return values.unflatten(-1, (self.channels, -1)).mT

    def together(self, values: Tensor) -> Tensor:
        return (values if self.channels_last else values.mT).flatten(-2)

    def rows(self, values: Tensor) -> Tensor:
        """From [n, ...] to a row for each position."""
        return self.apart(values.flatten(1)).flatten(0, 1)

    def unrolled(self, rows: Tensor, count: int) -> Tensor:
        """Back to [..., n, width] for `count` examples."""
        return self.together(rows.unflatten(-2, (count, -1)))

    def target_rows(self, targets: Tensor) -> Tensor:
        has_channels = targets.ndim == self.axes + 1 and (
            targets.shape[-1 if self.channels_last else 1] == self.channels
        )
        return self.rows(targets) if has_channels or self.channels == 1 else targets.flatten()

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        try:
            rows = self.each.checked_targets(self.target_rows(targets), self.channels)
        except ValueError as error:
            raise ValueError(f"{error} Here each pixel or token counts as a row.") from None
        return self._like(targets, rows)

    def known(self, targets: Tensor) -> Tensor:
        return self.each.known(self.target_rows(targets)).reshape(len(targets), -1)

    def filled(self, targets: Tensor) -> Tensor:
        return self._like(targets, self.each.filled(self.target_rows(targets)))

    def _like(self, targets: Tensor, rows: Tensor) -> Tensor:
        return (self.unrolled(rows, len(targets)) if rows.ndim > 1 else rows).reshape(targets.shape)

    def by_target(self, values: Tensor) -> Tensor:
        return self.apart(values).sum(-1)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.each.losses(*self._paired(outputs, targets)).reshape(len(outputs), -1)

    def uncertain_losses(self, outputs: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        raw, labels = self._paired(outputs, targets)
        return self.each.uncertain_losses(raw, self.rows(variance), labels).view(len(outputs), -1)

    def residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.unrolled(self.each.residuals(*self._paired(outputs, targets)), len(outputs))

    def _paired(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        raw, labels = self.rows(outputs), self.target_rows(targets)
        if len(raw) != len(labels):
            raise ValueError(
                f"The model predicts for {len(raw) // len(outputs)} positions in each example, but "
                f"the targets have shape {tuple(targets.shape)}. Give a target for each position."
            )
        return raw, labels

    def fisher_rank(self, width: int) -> int:
        return width // self.channels * self.each.fisher_rank(self.channels)

    def fisher_sum(self, outputs: Tensor, factors: Tensor) -> Tensor:
        own = factors.unflatten(-1, (self.each.fisher_rank(self.channels), -1)).mT.flatten(-3, -2)
        return self.unrolled(self.each.fisher_sum(self.rows(outputs), own), len(outputs))

    def whitened_residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        rows = self.each.whitened_residuals(*self._paired(outputs, targets))
        return rows.unflatten(0, (len(outputs), -1)).mT.flatten(1)

    def mean(self, outputs: Tensor) -> Tensor:
        return self.together(self.each.mean(self.apart(outputs)))

    def noise_variance(self, outputs: Tensor) -> Tensor:
        return self.together(self.each.noise_variance(self.apart(outputs)))

    def mean_jacobian(self, outputs: Tensor, columns: Tensor) -> Tensor:
        chosen = self.apart(unit_rows(outputs, columns))
        position, channel = chosen.sum(-1).argmax(-1), chosen.sum(-2).argmax(-1)
        raw = self.apart(outputs)[torch.arange(len(outputs), device=outputs.device), position]
        own = self.each.mean_jacobian(raw.flatten(0, 1), channel.view(1, -1)).view_as(raw)
        return self.together(chosen.sum(-1, keepdim=True) * own[:, :, None])

    def logits(self, probabilities: Tensor) -> Tensor:
        return self.each.logits(probabilities)

    def by_class(self, probabilities: Tensor) -> Tensor:
        return self.each.by_class(self.apart(probabilities.flatten(1)))

    def looked_up(self, targets: Tensor, table: Tensor) -> Tensor:
        found = self.each.looked_up(self.target_rows(targets), table)
        return found.reshape(len(targets), -1, table.shape[1])

    def settings(self) -> dict[str, Any]:
        layout = {name: value for name, value in vars(self).items() if name != "each"}
        return {"name": self.name, "positions": layout}
