"""How a network's raw outputs [n, width] become a loss, a mean and a noise variance."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from sigmahat.core.choices import LIKELIHOODS, VARIANCE_HEADS, require_choice
from sigmahat.core.variance_heads import HEADS

_LEAST_PROBABILITY = 1e-150  # the product of two is still a float64


class Likelihood(ABC):
    name: ClassVar[str]
    classifies: ClassVar[bool] = True

    @abstractmethod
    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        """Targets in the shape that `nll` takes, or an error that says why they don't fit."""

    @abstractmethod
    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood of each example [n]."""

    @abstractmethod
    def mean(self, outputs: Tensor) -> Tensor:
        """The predicted quantity [n, D]."""

    @abstractmethod
    def noise_variance(self, outputs: Tensor) -> Tensor:
        """The variance of a target around `mean` [n, D]."""

    @abstractmethod
    def fisher_rows(self, outputs: Tensor, columns: Tensor) -> Tensor:
        """Rows r [R, n, width], chosen by `columns` [R, n]. Over all `fisher_rank` of them, Σ rrᵀ
        is the expected second derivative of the loss by the outputs."""

    @abstractmethod
    def predictive_nll(self, outputs: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        """The loss [n] when the first D raw outputs are uncertain, with `variance` [n, D]."""

    def fisher_rank(self, width: int) -> int:
        return width

    def fisher_sum(self, outputs: Tensor, factors: Tensor) -> Tensor:
        """All the `fisher_rows`, weighted by `factors` [n, rank] and added up: [n, width]."""
        columns = torch.arange(factors.shape[1], device=outputs.device)[:, None].expand_as(
            factors.T
        )
        return (self.fisher_rows(outputs, columns) * factors.T[..., None]).sum(0)

    def mean_jacobian(self, outputs: Tensor, columns: Tensor) -> Tensor:
        """The derivative of `mean` in `columns` [R, n] by the outputs: [R, n, width]."""
        return unit_rows(outputs, columns)

    def nll_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The derivative of each example's loss by its outputs [n, width]."""
        return torch.func.grad(lambda raw: self.nll(raw, targets).sum())(outputs)

    def residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The targets less their `mean` [n, D]."""
        return targets.to(outputs) - self.mean(outputs)

    def whitened_residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The factors [n, rank] whose `fisher_sum` is the `nll_gradient`."""
        roots = self.fisher_sum(outputs, torch.ones_like(outputs))
        return (self.nll_gradient(outputs, targets) / roots).where(roots != 0, 0)

    def logits(self, probabilities: Tensor) -> Tensor:
        """Raw outputs whose `mean` is these probabilities, in float64."""
        raise TypeError(f"A {self.name} likelihood has no logits.")

    def by_class(self, probabilities: Tensor) -> Tensor:
        """`mean` with a last axis over the classes, which sums to one."""
        raise TypeError(f"A {self.name} likelihood has no classes.")

    def entropy(self, probabilities: Tensor) -> Tensor:
        """Of each example's labels [n], in nats."""
        p = self.by_class(probabilities).flatten(1)
        return -p.clamp_min(torch.finfo(p.dtype).tiny).log_().mul_(p).sum(1)  # `entr` is slow

    def targets_for(self, targets: Tensor, mean: Tensor) -> Tensor:
        """`checked_targets`, given a prediction's mean."""
        return self.checked_targets(targets, mean.shape[1])

    @property
    def needs_noise(self) -> bool:
        return False

    def settings(self) -> dict[str, Any]:
        """The arguments of `make_likelihood` that rebuild this one."""
        return {"name": self.name}


class Categorical(Likelihood):
    name = "categorical"

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        if width < 2:
            raise ValueError("The model has one output. Use likelihood='bernoulli' for one logit.")
        if targets.numel() != len(targets):
            remedy = (
                "For one-hot targets, pass targets.argmax(1)."
                if targets.shape[1:] == (width,)
                else "For a class per pixel or token, make each of those an example."
            )
            raise ValueError(
                f"Targets must be one class number per example, not shape {tuple(targets.shape)}. "
                f"{remedy}"
            )
        labels = targets.flatten().long()
        wrong = (labels != targets.flatten()) | (labels < 0) | (labels >= width)
        _refuse_targets(targets.flatten(), wrong, f"a class number from 0 to {width - 1}")
        return labels

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none")

    def mean(self, outputs: Tensor) -> Tensor:
        if outputs.ndim < 2 or not outputs.shape[-1] < 32 <= outputs.shape[-2]:
            return outputs.softmax(-1)
        # Along a short last axis torch's softmax is five times slower.
        return outputs.mT.softmax(-2).mT.contiguous()

    def noise_variance(self, outputs: Tensor) -> Tensor:
        probabilities = self.mean(outputs)
        return probabilities * (1 - probabilities)

    def mean_jacobian(self, outputs: Tensor, columns: Tensor) -> Tensor:
        probabilities, own = self._positive(outputs), unit_rows(outputs, columns)
        others = probabilities * (1 - own)
        # 1 − p as the sum of the other classes keeps its digits when p is nearly 1.
        return _total(probabilities * own) * (own * _total(others) - others)

    def logits(self, probabilities: Tensor) -> Tensor:
        return _log(probabilities)

    def by_class(self, probabilities: Tensor) -> Tensor:
        return probabilities

    def fisher_rank(self, width: int) -> int:
        return width - 1

    def fisher_rows(self, outputs: Tensor, columns: Tensor) -> Tensor:
        # Stick-breaking: row k sets the k-th likeliest class against all less likely ones. The
        # rows shrink fast with k, so most can be left out.
        probabilities = self._positive(outputs)
        place = probabilities.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        own, later = place == columns[..., None], probabilities * (place > columns[..., None])
        chosen, rest = _total(probabilities * own), _total(later)
        return (chosen * rest / (chosen + rest)).sqrt() * (own.to(outputs) - later / rest)

    def fisher_sum(self, outputs: Tensor, factors: Tensor) -> Tensor:
        # By running sums, as the rows themselves would take classes² numbers for each example.
        ranked, order, tails = self._ranked(outputs)
        own = factors * (ranked[:, :-1] * tails[:, 1:] / tails[:, :-1]).sqrt()
        earlier = functional.pad((own / tails[:, 1:]).cumsum(1), (1, 0))
        return torch.empty_like(ranked).scatter_(
            1, order, functional.pad(own, (0, 1)) - ranked * earlier
        )

    def residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return unit_rows(outputs, targets) - self.mean(outputs)

    def whitened_residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # The label is a "no" to each likelier class, and then a "yes" to its own.
        ranked, order, tails = self._ranked(outputs)
        place = (order == targets[:, None]).int().argmax(1, keepdim=True)
        rows = torch.arange(outputs.shape[1] - 1, device=outputs.device)
        no = (ranked[:, :-1] / (tails[:, 1:] * tails[:, :-1])).sqrt()
        yes = -(tails[:, 1:] / (ranked[:, :-1] * tails[:, :-1])).sqrt()
        return no * (rows < place) + yes * (rows == place)

    def predictive_nll(self, outputs: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        return self.nll(_probit(outputs - outputs.mean(1, keepdim=True), variance), targets)

    def _positive(self, outputs: Tensor) -> Tensor:
        return self.mean(outputs).clamp_min(_LEAST_PROBABILITY)

    def _ranked(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The probabilities from the largest down, their classes, and the sums from each on."""
        ranked, order = self._positive(outputs).sort(dim=1, descending=True, stable=True)
        return ranked, order, ranked.flip(1).cumsum(1).flip(1)


class Bernoulli(Likelihood):
    name = "bernoulli"

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        targets = _as_columns(targets if targets.is_floating_point() else targets.float(), width)
        _refuse_targets(targets, (targets < 0) | (targets > 1), "between 0 and 1")
        return targets

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        loss = functional.binary_cross_entropy_with_logits
        return loss(outputs, targets.to(outputs.dtype), reduction="none").sum(-1)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def logits(self, probabilities: Tensor) -> Tensor:
        rounding = torch.finfo(probabilities.dtype).eps / 4  # what 1 − p may have lost
        return _log(probabilities) - _log((1 - probabilities).clamp_min(rounding))

    def by_class(self, probabilities: Tensor) -> Tensor:
        return torch.stack([1 - probabilities, probabilities], -1)

    def noise_variance(self, outputs: Tensor) -> Tensor:
        return (outputs.sigmoid() * (-outputs).sigmoid()).clamp_min(_LEAST_PROBABILITY)

    def mean_jacobian(self, outputs: Tensor, columns: Tensor) -> Tensor:
        return self.noise_variance(outputs) * unit_rows(outputs, columns)

    def fisher_rows(self, outputs: Tensor, columns: Tensor) -> Tensor:
        return self.noise_variance(outputs).sqrt() * unit_rows(outputs, columns)

    def predictive_nll(self, outputs: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        return self.nll(_probit(outputs, variance), targets)


class Normal(Likelihood):
    """A normal distribution around `mean`, however its variance comes about."""

    classifies = False

    @abstractmethod
    def widened(self, factors: Tensor) -> "Normal":
        """With each output's noise variance multiplied by its factor [D]."""

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.predictive_nll(outputs, outputs.new_zeros(()), targets)

    def predictive_nll(self, outputs: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        squared = (targets.to(outputs.dtype) - self.mean(outputs)).square()
        return normal_nll(squared, self.noise_variance(outputs) + variance)


@dataclass(frozen=True)
class Gaussian(Normal):
    """Outputs are means. `noise` is a standard deviation, or one per output."""

    name = "gaussian"
    noise: tuple[float, ...] | None = None

    @property
    def needs_noise(self) -> bool:
        return self.noise is None

    @classmethod
    def from_residuals(cls, means: Tensor, targets: Tensor) -> "Gaussian":
        noise = (targets.cpu().double() - means.cpu().double()).square().mean(0).sqrt()
        if not noise.all():
            raise ValueError("The residuals are all zero, so they show no noise. Pass noise=.")
        return cls(tuple(noise.tolist()))

    def widened(self, factors: Tensor) -> "Gaussian":
        return Gaussian(tuple((factors.new_tensor(self.noise or 1.0) * factors.sqrt()).tolist()))

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        if self.noise is not None and len(self.noise) not in (1, width):
            raise ValueError(f"noise has {len(self.noise)} values for {width} outputs.")
        return _as_columns(targets, width)

    def fisher_rows(self, outputs: Tensor, columns: Tensor) -> Tensor:
        return self.noise_variance(outputs).rsqrt() * unit_rows(outputs, columns)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    def noise_variance(self, outputs: Tensor) -> Tensor:
        if self.noise and len(self.noise) == 1:  # without a copy from the host
            return outputs.new_full((), self.noise[0]).square().expand_as(outputs)
        return outputs.new_tensor(self.noise or 1.0).square().expand_as(outputs)

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "noise": self.noise}


@dataclass(frozen=True)
class Heteroscedastic(Normal):
    """Outputs are D means, then D values that give the variances."""

    name = "heteroscedastic"
    variance: str = VARIANCE_HEADS[0]
    factors: tuple[float, ...] = ()
    floors: tuple[float, ...] = ()
    """Each variance is its factor times (the head's + its floor). These correct a head that has
    learnt its training rows' small residuals."""

    def widened(self, factors: Tensor) -> "Heteroscedastic":
        product = factors * factors.new_tensor(self.factors or 1.0)
        return replace(self, factors=tuple(product.tolist()))

    def checked_targets(self, targets: Tensor, width: int) -> Tensor:
        columns = targets[0].numel()
        if width != 2 * columns:
            raise ValueError(
                f"For {columns} target(s) a heteroscedastic model needs {2 * columns} outputs, "
                f"means then raw variances, but it has {width}."
            )
        return _as_columns(targets, columns)

    def targets_for(self, targets: Tensor, mean: Tensor) -> Tensor:
        return _as_columns(targets, mean.shape[1])

    def fisher_rows(self, outputs: Tensor, columns: Tensor) -> Tensor:
        own, slope = (each(outputs.chunk(2, dim=-1)[1]) for each in HEADS[self.variance])
        roots = torch.cat([self.noise_variance(outputs).rsqrt(), slope / (math.sqrt(2) * own)], -1)
        return roots * unit_rows(outputs, columns)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.chunk(2, dim=-1)[0]

    def noise_variance(self, outputs: Tensor) -> Tensor:
        raw = outputs.chunk(2, dim=-1)[1].contiguous()  # strided, softplus is five times slower
        variance = HEADS[self.variance][0](raw)
        variance = variance + variance.new_tensor(self.floors) if self.floors else variance
        return variance * variance.new_tensor(self.factors) if self.factors else variance

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, **vars(self)}


_KINDS: tuple[type[Likelihood], ...] = (Categorical, Bernoulli, Gaussian, Heteroscedastic)


def make_likelihood(
    name: str, noise: Any = None, variance: str | None = None, **corrections: Any
) -> Likelihood:
    require_choice("likelihood", name, LIKELIHOODS)
    if variance is not None:
        require_choice("variance", variance, VARIANCE_HEADS)
        if name != Heteroscedastic.name:
            raise ValueError(f"variance= belongs to likelihood='heteroscedastic', not {name!r}.")
        if noise is None:
            return Heteroscedastic(variance, **{k: tuple(v) for k, v in corrections.items()})
    if noise is None:
        return next(kind for kind in _KINDS if kind.name == name)()
    if name != Gaussian.name:
        raise ValueError(f"noise= belongs to likelihood='gaussian', not {name!r}.")
    deviations = torch.as_tensor(noise, dtype=torch.float64).flatten().tolist()
    if not all(0 < deviation < math.inf for deviation in deviations):
        raise ValueError(f"noise is a standard deviation and must be positive, not {noise}.")
    return Gaussian(tuple(deviations))


def normal_nll(squared_residuals: Tensor, variance: Tensor) -> Tensor:
    return ((2 * math.pi * variance).log() + squared_residuals / variance).sum(-1) / 2


def unit_rows(outputs: Tensor, columns: Tensor) -> Tensor:
    """The derivative of the raw outputs in `columns` by all of them."""
    return functional.one_hot(columns, outputs.shape[1]).to(outputs)


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).double().log()


def _total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _probit(logits: Tensor, variance: Tensor) -> Tensor:
    """MacKay's approximation to averaging a sigmoid over a normal logit."""
    return logits / (1 + math.pi / 8 * variance).sqrt()


def _as_columns(targets: Tensor, width: int) -> Tensor:
    """Always [n, width], so that (n,) against (n, 1) can never broadcast to n × n."""
    if targets[0].numel() != width:
        raise ValueError(
            f"The model gives {width} output(s) per example, but the targets have shape "
            f"{tuple(targets.shape)}. Give one target per output."
        )
    return targets.reshape(len(targets), width)


def _refuse_targets(targets: Tensor, wrong: Tensor, expected: str) -> None:
    if wrong.any():
        row, value = int(wrong.nonzero()[0, 0]), targets[wrong][0].item()
        raise ValueError(f"The target in row {row} is {value}. It must be {expected}.")
