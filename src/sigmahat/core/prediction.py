"""What every method returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Prediction:
    """Each field is a CPU tensor [n, outputs]; for classifiers, on the probability scale."""

    mean: Tensor
    epistemic_std: Tensor
    """Uncertainty about the weights, which more data would reduce."""
    aleatoric_std: Tensor
    """Noise in the targets themselves."""
    std_lower: Tensor
    std_upper: Tensor
    """Bounds on `epistemic_std` without the Delta method's truncation. Ensembles have none."""

    @property
    def total_std(self) -> Tensor:
        return self.epistemic_std.hypot(self.aleatoric_std)

    @property
    def error(self) -> Tensor:
        """The approximation error ε: half the distance between the bounds."""
        return (self.std_upper - self.std_lower) / 2

    @property
    def score(self) -> Tensor:
        """One number per input [n]: the root of the epistemic variance summed over outputs."""
        return self.epistemic_std.norm(dim=1)
