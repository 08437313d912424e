"""What every method returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from sigmahat.core import storage
from sigmahat.core.deployment import Deployed
from sigmahat.core.inputs import Inputs, padded, probe_of
from sigmahat.core.likelihoods import Likelihood, PerPosition
from sigmahat.core.likelihoods.predictive import Predictive
from sigmahat.core.network import shaped_outputs
from sigmahat.core.next_rows import next_rows
from sigmahat.core.rereading import Reread, pieces
from sigmahat.core.training_rows import TrainingRows
from sigmahat.core.variation import Estimate, Function, Variation


@dataclass(frozen=True, repr=False)
class Prediction:
    """Each field is a CPU tensor [n, outputs], or of the logits' shape where they have pixels or
    tokens. For classifiers it is on the probability scale."""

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
    outputs: Tensor | None = None
    """The raw ones, for a user's own likelihood, whose distribution the mean may not settle."""

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """One after another. Where some have fewer tokens or pixels, zeros make up for them."""
        first, *others = parts
        if not others:
            return first
        found = (name for name, value in vars(first).items() if isinstance(value, Tensor))
        return replace(first, **{k: padded([vars(p)[k] for p in (first, *others)]) for k in found})

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        """With a change to each field that has a value for each output."""
        fields = (name for name, value in vars(self).items() if getattr(value, "ndim", 0) > 1)
        changes: dict[str, Any] = {name: change(vars(self)[name]) for name in fields}
        return replace(self, **changes)

    def shaped(self, likelihood: Likelihood, network: nn.Module, inputs: Inputs) -> Self:
        """From flat fields to the shape of the logits, if they have positions."""
        if not isinstance(likelihood, PerPosition):
            return self
        shape = shaped_outputs(network, inputs).shape[1:]
        return self.mapped(lambda values: values.reshape(len(values), *shape))

    def predictive(self, likelihood: Likelihood) -> Predictive:
        """The distribution of new targets that are not classes."""
        return likelihood.predictive(self.mean, self.total_std, self.outputs)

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
        return self.epistemic_std.flatten(1).norm(dim=1)

    def __repr__(self) -> str:
        """The shape, and the range of each main field."""
        parts = [str(list(self.mean.shape))]
        for name, values in vars(self).items() if self.mean.numel() else ():
            if values is not None and name == "sets":
                parts.append("sets")
            elif values is not None and name not in ("std_lower", "std_upper", "outputs"):
                parts.append(f"{name} {values.min():.3g} to {values.max():.3g}")
        return f"{type(self).__name__}({', '.join(parts)})"


def by_position[P: "Prediction"](
    p: P, targets: Tensor, likelihood: Likelihood
) -> tuple[P, Tensor, Likelihood]:
    """With a row for each pixel or token, if there are those."""
    if not isinstance(likelihood, PerPosition):
        return p, targets, likelihood
    rows = replace(p, information=None).mapped(
        lambda values: _rows(values, p.mean.ndim, likelihood)
    )
    if len(labels := likelihood.target_rows(targets)) != len(rows.mean):
        raise ValueError(
            f"The predictions have shape {tuple(p.mean.shape)}, and the targets "
            f"{tuple(targets.shape)}. Give a target for each pixel or token."
        )
    return rows, labels, likelihood.each


def _rows(values: Tensor, axes: int, likelihood: PerPosition) -> Tensor:
    """Sets for yes-or-no labels have one axis more, for the two answers."""
    return likelihood.rows(values) if values.ndim == axes else values.reshape(-1, 1, 2)


class Predictor(ABC):
    """Any method, fitted."""

    likelihood: Likelihood
    rows: TrainingRows

    @property
    def room_for_data(self) -> int:
        """The bytes up to which held-out rows are read just once, and kept."""
        return 2**27

    @abstractmethod
    def predict(self, inputs: Any) -> Prediction: ...

    @abstractmethod
    def stored(self) -> storage.Stored:
        """What `save` writes."""

    def variation(self) -> Variation:
        """What the next three methods need of this one."""
        raise TypeError(f"A {type(self).__name__} has error bars only for one row at a time.")

    def estimate(self, function: Function, *inputs: Any) -> Estimate:
        """The value and epistemic σ of a `function` of the predicted means, such as a difference,
        a ratio or an average. It is given the means of each of the `inputs`, in float64."""
        if not callable(function) or not inputs:
            raise TypeError("Pass a function and then inputs, as in estimate(torch.mean, x).")
        sets = [Reread(partial(self.rows.inputs, each)) for each in inputs]
        return self.variation().estimate(function, sets)

    def next_rows(self, pool: Any, count: int) -> Tensor:
        """The positions in `pool` of the `count` rows that are best labelled next, in order."""
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"count must be a whole number from 1, not {count!r}.")
        sketches = map(self.variation().sketch, pieces(self.rows.inputs(pool)))
        return next_rows(list(sketches), int(count))

    def as_module(self, sample: Any, *, total: bool = False) -> nn.Module:
        """A module that returns `mean, epistemic_std`, or with `total` `mean, total_std`, and is
        differentiable in its inputs. It is checked against `predict` on a `sample` of inputs."""
        p = self.predict(probe := probe_of(next(self.rows.inputs(sample))))
        module = Deployed(self.variation().moments(probe), total)
        module.require_same(probe, p.mean, p.total_std if total else p.epistemic_std)
        return module

    def save(self, folder: str | Path) -> None:
        storage.write(Path(folder) / storage.PREDICTOR_FILE, *self.stored())
