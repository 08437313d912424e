"""What the methods ask of a likelihood, and how all of it follows from a distribution."""

import json
import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional

from sigmahat.core.likelihoods.outcomes import NORMAL_DRAWS, fisher_roots
from sigmahat.core.likelihoods.predictive import Density, Predictive, Tabulated

LEAST_PROBABILITY = 1e-150  # the product of two is still a float64

_subclasses: dict[tuple[str, str], type["Likelihood"]] = {}


class Likelihood:
    """How targets scatter around a model's outputs. Subclass it and define `distribution`.

    The built-in ones replace the other methods with closed forms.
    """

    name: ClassVar[str] = ""
    classifies: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        _subclasses[cls.__module__, cls.__name__] = cls
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def distribution(self, outputs: Tensor) -> Distribution:
        """Of D independent targets [n, D], from outputs [n, width]. With several outputs for each
        target, the first D are the first of each, and so on."""
        raise NotImplementedError(
            f"Give {self.name} a method distribution(self, outputs) that returns a "
            "torch.distributions.Distribution of the targets."
        )

    # ---- Targets

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        """Targets in the shape that `losses` takes, or an error that says why they don't fit."""
        given = self.distribution(torch.ones(len(targets), width, dtype=torch.float64))
        if len(given.batch_shape) != 2 or given.event_shape or width % given.batch_shape[1]:
            raise ValueError(
                f"{self.name}.distribution must be of single numbers, with batch shape "
                f"[rows, targets], not {tuple(given.batch_shape)}. Keep the last axis when you "
                "take columns, as outputs.chunk(2, dim=1) does."
            )
        targets = as_columns(targets, given.batch_shape[1])
        wrong = ~given.support.check(targets) & self.known(targets)  # type: ignore[union-attr]
        refuse_targets(targets, wrong, f"in the distribution's support, {given.support}")
        return targets

    def targets_for(self, targets: Tensor, mean: Tensor) -> Tensor:
        """`checked_targets`, given a prediction's mean."""
        return as_columns(targets, mean.shape[1])

    def known(self, targets: Tensor) -> Tensor:
        """Which are not missing: [n, targets]."""
        return ~targets.isnan()

    def filled(self, targets: Tensor) -> Tensor:
        """With some possible value in place of each that is missing."""
        known = self.known(targets)
        return targets.where(known, targets[known][0] if known.any() else 1)

    def by_target(self, values: Tensor) -> Tensor:
        """Values for each column of `mean`, summed over those that belong to one target."""
        return values

    # ---- The loss and its derivatives

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood of each target [n, targets]."""
        return -self.distribution(outputs).log_prob(targets.to(outputs.dtype))

    def nll(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Of each example [n]."""
        losses = self.losses(outputs, targets)
        return (losses if weights is None else losses * weights.to(losses)).sum(-1)

    def nll_gradient(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """The derivative of each example's loss by its outputs [n, width]."""
        with torch.enable_grad():
            raw = outputs.detach().requires_grad_()
            return torch.autograd.grad(self.nll(raw, targets, weights).sum(), raw)[0]

    def fisher_rank(self, width: int) -> int:
        return width

    def fisher_sum(self, outputs: Tensor, factors: Tensor) -> Tensor:
        """Σ factor × r, from factors [..., n, rank] to [..., n, width]. The roots r are such that
        Σ rrᵀ is the loss's expected second derivative by the outputs. Root k belongs to target
        number k modulo the number of targets."""
        return _blockwise(fisher_roots(self.distribution, outputs), factors)

    def whitened_residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The factors [n, rank] whose `fisher_sum` is the `nll_gradient`."""
        inverse = torch.linalg.pinv(fisher_roots(self.distribution, outputs), hermitian=True)
        return _blockwise(inverse, self.nll_gradient(outputs, targets))

    def uncertain_losses(self, outputs: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        """`losses` when the first raw outputs are uncertain, with `variance` [n, D]."""
        shift = functional.pad(variance.sqrt(), (0, outputs.shape[1] - variance.shape[1]))
        return -self._mixture(outputs, shift)(targets)

    # ---- Predictions

    def mean(self, outputs: Tensor) -> Tensor:
        """The predicted quantity [..., D]."""
        return self.distribution(outputs.flatten(0, -2)).mean.unflatten(0, outputs.shape[:-1])

    def noise_variance(self, outputs: Tensor) -> Tensor:
        """The variance of a target around `mean` [..., D]."""
        return self.distribution(outputs.flatten(0, -2)).variance.unflatten(0, outputs.shape[:-1])

    def mean_jacobian(self, outputs: Tensor, columns: Tensor) -> Tensor:
        """The derivative of `mean` in `columns` [R, n] by the outputs: [R, n, width]."""
        slopes = self._slopes(outputs)
        return (slopes * unit_rows(slopes[:, 0], columns)[:, :, None]).flatten(2)

    def residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The targets less their `mean` [n, D]."""
        return targets.to(outputs) - self.mean(outputs)

    @property
    def needs_outputs(self) -> bool:
        """Whether `predictive` needs more than the mean and the total σ."""
        return not self.classifies

    def predictive(self, mean: Tensor, std: Tensor, outputs: Tensor | None) -> Predictive:
        """The distribution of new targets, whose total σ is `std`. What that has beyond the noise
        moves the raw outputs along the mean's gradient."""
        assert outputs is not None
        raw = outputs.double()
        excess = (std.double().square() - self.noise_variance(raw)).clamp_min(0).sqrt()
        slopes = self._slopes(raw)
        shift = (slopes / slopes.square().sum(1, keepdim=True) * excess[:, None]).nan_to_num()
        shift, support = self._within(raw, shift, 2 * excess), self.distribution(raw[:1]).support
        return Tabulated(mean, std, support, lambda rows: self._mixture(raw[rows], shift[rows]))

    def _within(self, outputs: Tensor, shift: Tensor, reach: Tensor) -> Tensor:
        """The `shift` [n, outputs for each, D], shortened so that a steep link moves no mean
        further than `reach`. It grows from far below, as a long one could overflow."""
        mean, trial = self.mean(outputs), shift / (2 * shift.abs().amax(1, True)).clamp_min(1)
        for _ in range(200):
            longer = (1.25 * trial).clamp(-shift.abs(), shift.abs())
            ends = (self.mean(outputs + side * longer.flatten(1)) for side in (-1, 1))
            fits = torch.stack([(end - mean).abs() <= reach for end in ends]).all(0)
            if (longer := longer.where(fits[:, None], trial)).equal(trial):
                break
            trial = longer
        return trial.flatten(1)

    def _slopes(self, outputs: Tensor) -> Tensor:
        """Of each target's mean by its own outputs: [n, outputs for each, D]."""
        with torch.inference_mode(False), torch.enable_grad():
            mean = self.mean(raw := outputs.clone().requires_grad_())
            (slopes,) = torch.autograd.grad(mean.sum(), raw, create_graph=outputs.requires_grad)
            return slopes.unflatten(1, (-1, mean.shape[1]))

    def _mixture(self, outputs: Tensor, shift: Tensor) -> Density:
        def log_density(values: Tensor) -> Tensor:
            total = values.new_tensor(-math.inf, dtype=outputs.dtype)
            for draw in NORMAL_DRAWS.tolist():
                own = self.distribution(outputs + draw * shift).log_prob(values.to(outputs))
                total = total.logaddexp(own.nan_to_num(-math.inf))
            return total - math.log(len(NORMAL_DRAWS))

        return log_density

    # ---- Classes

    def logits(self, probabilities: Tensor) -> Tensor:
        """Raw outputs whose `mean` is these probabilities, in float64."""
        raise TypeError(f"A {self.name} likelihood has no logits.")

    def by_class(self, probabilities: Tensor) -> Tensor:
        """`mean` with a last axis over the classes, which sums to one."""
        raise TypeError(f"A {self.name} likelihood has no classes.")

    def looked_up(self, targets: Tensor, table: Tensor) -> Tensor:
        """Each label's row of a table [classes, m], or a soft label's mean of them:
        [n, targets, m]."""
        raise TypeError(f"A {self.name} likelihood has no classes.")

    def entropy(self, probabilities: Tensor) -> Tensor:
        """Of each example's labels [n], in nats."""
        p = self.by_class(probabilities).flatten(1)
        return -p.clamp_min(torch.finfo(p.dtype).tiny).log_().mul_(p).sum(1)  # `entr` is slow

    # ---- Saving

    @property
    def needs_noise(self) -> bool:
        return False

    def settings(self) -> dict[str, Any]:
        """The arguments of `make_likelihood` that rebuild this one."""
        try:
            kind, attributes = type(self), json.loads(json.dumps(vars(self)))
            return {"name": kind.__name__, "module": kind.__module__, "attributes": attributes}
        except TypeError as error:
            raise TypeError(
                f"{self.name} can't be saved: {error}. Keep only numbers, text and lists of them "
                "in its attributes."
            ) from None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"

    @staticmethod
    def users_own(name: str, module: str, attributes: dict[str, Any]) -> "Likelihood":
        """Code is never saved, so the class must have been defined. It may have moved."""
        namesakes = [kind for (_, own), kind in _subclasses.items() if own == name]
        kinds = [kind for kind in namesakes if kind.__module__ == module] or namesakes
        if len(kinds) != 1:
            raise ValueError(
                f"This predictor has your own likelihood {name}, from {module}. Define or import "
                "that class before loading it, and no other of that name."
            )
        likelihood = object.__new__(kinds[0])
        vars(likelihood).update(attributes)
        return likelihood


def unit_rows(outputs: Tensor, columns: Tensor) -> Tensor:
    """The derivative of the raw outputs in `columns` by all of them."""
    return functional.one_hot(columns, outputs.shape[1]).to(outputs)


def as_columns(targets: Tensor, width: int) -> Tensor:
    """Always [n, width], so that (n,) against (n, 1) can never broadcast to n × n."""
    if targets.shape[1:].numel() != width:
        raise ValueError(
            f"The model gives {width} output(s) per example, but the targets have shape "
            f"{tuple(targets.shape)}. Give one target per output."
        )
    return targets.reshape(len(targets), width)


def refuse_targets(targets: Tensor, wrong: Tensor, expected: str) -> None:
    if wrong.any():
        row, value = int(wrong.nonzero()[0, 0]), targets[wrong][0].item()
        raise ValueError(f"The target in row {row} is {value}. It must be {expected}.")


def _blockwise(blocks: Tensor, values: Tensor) -> Tensor:
    """Each target's matrix [n, D, k, k] times its k values among [..., n, k·D]."""
    parts = values.unflatten(-1, (-1, blocks.shape[1]))
    return torch.einsum("ndij,...njd->...nid", blocks, parts.to(blocks)).flatten(-2)
