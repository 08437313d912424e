"""What the likelihoods that come with sigmahat share."""

from typing import Any

from torch import Tensor

from sigmahat.core.likelihoods.base import Likelihood


class BuiltIn(Likelihood):
    """Closed forms take the place of what would be derived from a distribution."""

    def fisher_diagonal_roots(self, outputs: Tensor) -> Tensor:
        """[n, width], for a loss that has no mixed second derivatives on average."""
        raise NotImplementedError

    def fisher_sum(self, outputs: Tensor, factors: Tensor) -> Tensor:
        return self.fisher_diagonal_roots(outputs) * factors

    def whitened_residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        roots = self.fisher_diagonal_roots(outputs)
        return (self.nll_gradient(outputs, targets) / roots).where(roots != 0, 0)

    def targets_for(self, targets: Tensor, mean: Tensor) -> Tensor:
        return self.checked_targets(targets, mean.shape[1])

    @property
    def needs_outputs(self) -> bool:
        return False

    def settings(self) -> dict[str, Any]:
        return {"name": self.name}
