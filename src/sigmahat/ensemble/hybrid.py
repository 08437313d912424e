"""Error bars of the bootstrap's size and shape from a few networks.

The bootstrap's variance comes from resampling and from the seed. The `refit` estimator measures the
first and infers the second, and a deep ensemble shows the second, though noisily from so few. So

    σ² = the members' mean of refit's variance, with less of its seed part,  +  S/2,

where S is the variance among the members.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.conventions import trained_here
from sigmahat.core.examples import Examples
from sigmahat.core.inputs import Inputs
from sigmahat.core.likelihoods import Gaussian, Likelihood, Normal
from sigmahat.core.memory import room_for_data
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.probabilities import LARGEST_STD, label_noise
from sigmahat.core.progress import progress_bar
from sigmahat.core.reading import as_batches
from sigmahat.core.storage import Stored
from sigmahat.core.targets import prepared
from sigmahat.core.training_rows import TrainingRows, columns_of
from sigmahat.core.weighting import Weighting
from sigmahat.delta.delta import Delta
from sigmahat.delta.estimators import REFIT
from sigmahat.ensemble.choosing import own_kind
from sigmahat.ensemble.ensemble import Ensemble
from sigmahat.ensemble.feasibility import require_feasible
from sigmahat.ensemble.fitting import Factory
from sigmahat.ensemble.recipe import Recipe
from sigmahat.ensemble.variation import HybridVariation

# Of the seed's variance. Chosen on the design half of benchmarks/sizes.
_INFERRED, _OBSERVED = 0.5, 0.5
_SAMPLE = 500  # training rows, for the seed ratio
_WORK = 10**9  # rows × weights for all jackknives; on large problems one is already smooth


@dataclass(repr=False, eq=False)
class Hybrid(Predictor):
    ensemble: Ensemble
    jackknives: list[Delta]
    """Of all members, or of the first few if they are costly."""
    factors: list[float]
    """What multiplies each one's variance."""
    seed_ratio: float
    """The seed's variance over resampling's, on the training rows."""

    def __post_init__(self) -> None:
        self.likelihood, self.rows = self.ensemble.likelihood, self.ensemble.rows

    @classmethod
    def fit(
        cls,
        make_model: Factory,
        data: Any,
        *,
        likelihood: str | Likelihood,
        members: int = 5,
        validation: Any = None,
        rank: int | str = "auto",
        weights: str | Sequence[str] = "all",
        memory_gb: float | None = None,
        **training: Any,
    ) -> "Hybrid":
        """Train `members` networks on all of `data`. `validation`, `rank` and `weights` are
        `Delta.fit`'s, and other keywords are those of `Ensemble.fit`."""
        _require_usable(members, training.get("resample", False), training)
        data = list(data) if isinstance(data, Iterator) else data  # it may be read twice
        is_ours = not own_kind(make_model, training)
        if likelihood == "heteroscedastic" and is_ours:
            training = {"l2": Recipe.l2} | training  # or it would tune itself, with β-NLL
        own: dict[str, Any] = {
            "rank": rank,
            "weights": weights,
            "memory_gb": memory_gb,
            "validation": validation,
        }
        examples = as_batches(data, room_for_data(memory_gb), many_draws=True)
        require_feasible(make_model, examples, likelihood, **own)
        ensemble = Ensemble.fit(
            make_model,
            examples if is_ours and not examples.augmented else data,
            likelihood=likelihood,
            members=members,
            memory_gb=memory_gb,
            **training,
        )
        ensemble.rows = replace(ensemble.rows, columns=columns_of(data))
        return cls.from_ensemble(ensemble, examples, **own)

    @classmethod
    def from_ensemble(
        cls,
        ensemble: Ensemble,
        data: Any,
        *,
        validation: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        groups: Any = None,
        l2: float | str | None = None,
        rank: int | str = "auto",
        weights: str | Sequence[str] = "all",
        memory_gb: float | None = None,
    ) -> "Hybrid":
        """From a deep ensemble and its training `data`. The other options are `Delta.fit`'s.
        The weights and groups are the ensemble's own, unless they are given."""
        recipe, family, own = ensemble.recipe, ensemble.likelihood, ensemble[:]
        _require_usable(len(ensemble), ensemble.members[0].resample, vars(recipe or Recipe()))
        examples = as_batches(
            ensemble.rows.ordered(data), room_for_data(memory_gb), many_draws=True
        )
        weighting = ensemble.weighting.updated(Weighting.of(sample_weight, class_weight, groups))
        if own.unchecked:
            own.likelihood = family = prepared(own.networks[0], examples, family)[1]
        if own.rows.marks is None:
            own.rows = TrainingRows.of(data, examples)
        given = isinstance(family, Gaussian) and not ensemble.noise_inferred
        settings: dict[str, Any] = {
            **vars(weighting),
            "likelihood": family.name if isinstance(family, Normal) else family,
            "noise": family.settings()["noise"] if given else None,
            "variance": family.settings().get("variance") if isinstance(family, Normal) else None,
            "validation": None
            if validation is None
            else own.rows.held_out(validation, "validation", room_for_data(memory_gb)),
            "l2": l2 or (recipe and recipe.l2) or "auto",
        }
        jackknives, ours = [], trained_here(isinstance(recipe, Recipe))
        with progress_bar("Jackknives", len(ensemble), "members") as bar, ours:
            for network in ensemble.networks:
                delta = Delta.fit(
                    network, examples, rank=rank, weights=weights, memory_gb=memory_gb, **settings
                )
                jackknives.append(delta.with_seed_share(_INFERRED))
                bar.update()
                if (len(jackknives) + 1) * len(examples) * delta.diagnostics.weights > _WORK:
                    break
        ratio = _seed_ratio(own, jackknives[0], examples.sample.spread(_SAMPLE))
        return cls(own, jackknives, [1 / len(jackknives)] * len(jackknives), ratio)

    @property
    def room_for_data(self) -> int:
        return self.jackknives[0].room_for_data

    def using(self, *, rank: int) -> "Hybrid":
        """The same fit with a K of at most `rank`."""
        return replace(
            self, jackknives=[each.using(rank=min(rank, each.rank)) for each in self.jackknives]
        )

    def predict(self, inputs: Any) -> Prediction:
        """The ensemble's mean. The bounds are those of the jackknives' truncation."""
        return Prediction.joined(map(self._for_batch, self.rows.inputs(inputs)))

    def _for_batch(self, inputs: Inputs) -> Prediction:
        p, own = self.ensemble.predict(inputs), [each.predict(inputs) for each in self.jackknives]
        variances = _OBSERVED * _seed_variance(self.ensemble, p)
        for factor, each in zip(self.factors, own, strict=True):
            stds = torch.stack([each.epistemic_std, each.std_lower, each.std_upper])
            variances = variances + factor * stds.double().square()
        stds, noise = variances.sqrt().to(p.mean.dtype), p.aleatoric_std
        if self.jackknives[0].estimator == REFIT:  # format 2 holds plain jackknives
            if self.likelihood.classifies:
                stds = stds.clamp_max(LARGEST_STD)
                noise = label_noise(p.mean, stds[0])
            else:  # the ensemble's own noise includes the resampling variance
                noise = torch.stack([each.aleatoric_std for each in own]).square().mean(0).sqrt()
        return Prediction(p.mean, stds[0], noise, stds[1], stds[2], outputs=p.outputs)

    def variation(self) -> HybridVariation:
        parts = [each.variation() for each in (self.ensemble, *self.jackknives)]
        factors = [_OBSERVED * _seed_factor(self.ensemble), *self.factors]
        is_refit = self.jackknives[0].estimator == REFIT
        return HybridVariation(parts, factors, self.likelihood.classifies, is_refit)

    def stored(self) -> Stored:
        header = {"method": "hybrid", "factors": self.factors, "seed_ratio": self.seed_ratio}
        parts = {f"jackknife {i}": delta.stored() for i, delta in enumerate(self.jackknives)}
        return Stored.nesting(header, {"ensemble": self.ensemble.stored(), **parts})

    @classmethod
    def restore(
        cls, stored: Stored, model: nn.Module | Factory, memory_gb: float | None
    ) -> "Hybrid":
        ensemble, header = Ensemble.restore(stored.part("ensemble"), model), stored.header
        factors = header.get("factors") or _factors_of_format_2(header)
        jackknives = [
            Delta.restore(stored.part(f"jackknife {i}"), network, memory_gb)
            for i, network in enumerate(ensemble.networks[: len(factors)])
        ]
        return cls(ensemble, jackknives, factors, header["seed_ratio"])

    def __repr__(self) -> str:
        return f"Hybrid({len(self.ensemble)} members, {self.likelihood.name})"


def _require_usable(members: int, resample: bool, recipe: dict[str, Any]) -> None:
    if members < 2 or resample:
        raise ValueError("A hybrid needs two or more members, each trained on all the rows.")
    if recipe.get("fgsm") or recipe.get("beta"):
        raise ValueError(
            "The jackknife assumes the plain loss, which fgsm and beta change. "
            "Train without them, as Hybrid.fit does by default."
        )


def _seed_factor(ensemble: Ensemble) -> float:
    """From the ensemble's variance to the seed's, which has the divisor M − 1."""
    return len(ensemble) / (len(ensemble) - 1) / ensemble.variance_scale


def _seed_variance(ensemble: Ensemble, p: Prediction) -> Tensor:
    return _seed_factor(ensemble) * p.epistemic_std.double().square()


def _seed_ratio(ensemble: Ensemble, jackknife: Delta, sample: Examples) -> float:
    seed = _seed_variance(ensemble, ensemble.predict(sample.inputs)).sum()
    resampling = jackknife.with_seed_share(0).predict(sample.inputs).epistemic_std.double()
    return float(seed / resampling.square().sum()) if resampling.any() else 0.0


def _factors_of_format_2(header: dict[str, Any]) -> list[float]:
    """Each jackknife had one leverage, and stood in for half of the seed's variance."""
    leverages = header["leverages"]
    return [(1 + header["seed_ratio"] / 2) / (1 - h) / len(leverages) for h in leverages]
