"""Error bars of the bootstrap's size from a few networks.

The bootstrap's variance has two parts. The jackknife measures the one that comes from resampling,
and a deep ensemble shows the one that comes from the seed:

    σ² = (1 + κ/2) J + S/2,    J = the members' mean of (jackknife variance) / (1 − h),

where S is the variance among the members. From so few, S is noisy, so half of it is replaced by
κJ, which has the same total on the training inputs.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.examples import as_examples, as_inputs
from sigmahat.core.likelihoods import Gaussian
from sigmahat.core.network import trainable
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.progress import progress_bar
from sigmahat.core.storage import Stored
from sigmahat.delta.delta import Delta
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.fitting import Factory
from sigmahat.ensemble.recipe import Recipe

_SMOOTHED = 0.5  # the share of S that κJ replaces
_SAMPLE = 2000  # training rows, for h and κ
_WORK = 10**9  # rows × weights for all jackknives; on large problems one is already smooth


@dataclass(repr=False, eq=False)
class Hybrid(Predictor):
    ensemble: Ensemble
    jackknives: list[Delta]
    """Of all members, or of the first few if they are costly."""
    leverages: list[float]
    """h for each: how much of its own residual an influential example has fitted away."""
    seed_ratio: float
    """κ: the seed's variance over resampling's."""

    def __post_init__(self) -> None:
        self.likelihood = self.ensemble.likelihood

    @classmethod
    def fit(
        cls,
        make_model: Factory,
        data: Any,
        *,
        likelihood: str,
        members: int = 5,
        rank: int | str = "auto",
        memory_gb: float | None = None,
        **training: Any,
    ) -> "Hybrid":
        """Train `members` networks on all of `data`. Other keywords are those of `Ensemble.fit`."""
        examples, training = as_examples(data), {"l2": Recipe.l2} | training
        _require_usable(members, training.get("resample", False), training["l2"], training)
        ensemble = Ensemble.fit(
            make_model, examples, likelihood=likelihood, members=members, **training
        )
        return cls.from_ensemble(ensemble, examples, rank=rank, memory_gb=memory_gb)

    @classmethod
    def from_ensemble(
        cls,
        ensemble: Ensemble,
        data: Any,
        *,
        l2: float | str | None = None,
        rank: int | str = "auto",
        memory_gb: float | None = None,
    ) -> "Hybrid":
        """From a deep ensemble and its training `data`. `l2` is its recipe's, or else inferred."""
        examples, recipe, family = as_examples(data), ensemble.recipe, ensemble.likelihood
        l2 = l2 or (recipe.l2 if recipe else "auto")
        _require_usable(len(ensemble), ensemble.members[0].resample, l2, vars(recipe or Recipe()))
        fixed = isinstance(family, Gaussian) and not ensemble.noise_inferred
        settings: dict[str, Any] = {
            "likelihood": family.name,
            "sketch": True,
            "noise": family.settings()["noise"] if fixed else None,
        }
        sample = examples.spread(_SAMPLE)
        jackknives, leverages, resampling = [], [], 0.0
        work = len(examples) * sum(w.numel() for w in trainable(ensemble.networks[0]).values())
        chosen = ensemble.networks[: max(1, _WORK // work)]
        with progress_bar("Jackknives", len(chosen), "members") as bar:
            for network in chosen:
                delta = Delta.fit(
                    network,
                    examples,
                    l2=l2,
                    estimator="jackknife",
                    rank=rank,
                    memory_gb=memory_gb,
                    **settings,
                )
                own, ggn = delta.predict_each([delta, delta.using(estimator="ggn")], sample.inputs)
                jackknives.append(delta)
                leverages.append(_leverage(ggn, sample.targets.cpu()))
                resampling += float(_variances(own)[0].sum()) / (1 - leverages[-1]) / len(chosen)
                bar.update()
        seed = float(_seed_variance(ensemble, ensemble.predict(sample.inputs)).sum())
        return cls(ensemble[:], jackknives, leverages, seed / resampling if resampling else 0.0)

    def using(self, *, rank: int) -> "Hybrid":
        """The same fit with a K of at most `rank`."""
        return replace(
            self, jackknives=[each.using(rank=min(rank, each.rank)) for each in self.jackknives]
        )

    def predict(self, inputs: Any) -> Prediction:
        """The ensemble's mean and noise. The bounds are those of the jackknives' truncation."""
        inputs = as_inputs(inputs)
        p, pairs = self.ensemble.predict(inputs), zip(self.jackknives, self.leverages, strict=True)
        resampling = sum(_variances(delta.predict(inputs)) / (1 - h) for delta, h in pairs)
        smooth = (1 + _SMOOTHED * self.seed_ratio) * resampling / len(self.jackknives)
        seed = (1 - _SMOOTHED) * _seed_variance(self.ensemble, p)
        std, lower, upper = (smooth + seed).sqrt().to(p.mean.dtype)
        return Prediction(p.mean, std, p.aleatoric_std, lower, upper)

    def stored(self) -> Stored:
        header = {"method": "hybrid", "leverages": self.leverages, "seed_ratio": self.seed_ratio}
        parts = {f"jackknife {i}": delta.stored() for i, delta in enumerate(self.jackknives)}
        return Stored.nesting(header, {"ensemble": self.ensemble.stored(), **parts})

    @classmethod
    def restore(
        cls, stored: Stored, model: nn.Module | Factory, memory_gb: float | None
    ) -> "Hybrid":
        ensemble = Ensemble.restore(stored.part("ensemble"), model)
        jackknives = [
            Delta.restore(stored.part(f"jackknife {i}"), network, memory_gb)
            for i, network in enumerate(ensemble.networks[: len(stored.header["leverages"])])
        ]
        return cls(ensemble, jackknives, stored.header["leverages"], stored.header["seed_ratio"])

    def __repr__(self) -> str:
        return f"Hybrid({len(self.ensemble)} members, {self.likelihood.name})"


def _require_usable(members: int, resample: bool, l2: Any, recipe: dict[str, Any]) -> None:
    if members < 2 or resample:
        raise ValueError("A hybrid needs two or more members, each trained on all the rows.")
    if not l2:
        raise ValueError("A hybrid needs a positive l2, as the Delta method does. Try 'auto'.")
    if recipe.get("fgsm") or recipe.get("beta"):
        raise ValueError(
            "The jackknife assumes a minimum of the plain objective, which fgsm and beta change. "
            "Train without them, as Hybrid.fit does by default."
        )


def _variances(p: Prediction) -> Tensor:
    return torch.stack([p.epistemic_std, p.std_lower, p.std_upper]).double().square()


def _seed_variance(ensemble: Ensemble, p: Prediction) -> Tensor:
    """With divisor M − 1."""
    factor = len(ensemble) / (len(ensemble) - 1) / ensemble.variance_scale
    return factor * p.epistemic_std.double().square()


def _leverage(ggn: Prediction, targets: Tensor) -> float:
    """The mean of the examples' leverages, each weighted by its share of the jackknife's variance.

    Training shrinks an example's squared residual by 1 − h, and the jackknife's variance with it.
    """
    noise = ggn.aleatoric_std.double().square().clamp_min(1e-12)
    leverages = (ggn.epistemic_std.double().square() / noise).clamp_max(0.99)
    mean = ggn.mean.double()
    if targets.numel() != mean.numel():  # class numbers
        own = targets.long().view(-1, 1)
        leverages, mean, noise = (each.gather(1, own) for each in (leverages, mean, noise))
        targets = torch.ones_like(mean)
    weights = leverages * (targets.double().reshape(mean.shape) - mean).square() / noise
    return float((weights * leverages).sum() / weights.sum().clamp_min(1e-300))
