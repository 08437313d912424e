"""What every method returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from sigmahat.core import storage
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.training_rows import TrainingRows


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
    information: Tensor | None = None
    """[n], from an ensemble of classifiers: the mutual information of the label and the member."""

    def widened(self, factor: Tensor | float) -> "Prediction":
        """With every standard deviation multiplied by `factor`."""
        names = ("epistemic_std", "aleatoric_std", "std_lower", "std_upper")
        return replace(self, **{name: getattr(self, name) * factor for name in names})

    def rescaled(self, scale: Tensor, offset: Tensor) -> "Prediction":
        """In other units: `scale` times these, plus `offset`."""
        return replace(self.widened(scale), mean=self.mean * scale + offset)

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


class Predictor(ABC):
    """Any method, fitted."""

    likelihood: Likelihood
    rows: TrainingRows

    @abstractmethod
    def predict(self, inputs: Any) -> Prediction: ...

    @abstractmethod
    def stored(self) -> storage.Stored:
        """What `save` writes."""

    def save(self, folder: str | Path) -> None:
        storage.write(Path(folder) / storage.PREDICTOR_FILE, *self.stored())
