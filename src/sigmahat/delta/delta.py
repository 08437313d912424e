"""The Delta method: error bars from the curvature of the loss around one trained network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core import storage
from sigmahat.core.choices import require_choice
from sigmahat.core.conventions import check_trained
from sigmahat.core.inputs import Inputs, joined, row_count
from sigmahat.core.likelihoods import (
    Likelihood,
    Normal,
    make_likelihood,
)
from sigmahat.core.modes import differentiating
from sigmahat.core.network import trainable, working_copy
from sigmahat.core.objective import Objective
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.probabilities import LARGEST_STD, label_noise
from sigmahat.core.reading import as_batches
from sigmahat.core.targets import prepared
from sigmahat.core.torch_internals import uncompiled
from sigmahat.core.training_rows import TrainingRows
from sigmahat.core.weighting import Weighting
from sigmahat.delta import held_out, saving
from sigmahat.delta.budget import Budget
from sigmahat.delta.choosing import fit_curvature, settled
from sigmahat.delta.curvature import Curvature
from sigmahat.delta.diagnostics import Diagnostics, diagnose
from sigmahat.delta.estimators import EIGENPAIRS, ESTIMATORS, REFIT
from sigmahat.delta.problem import Problem
from sigmahat.delta.propagation import Quantity, deviations, joint_covariance
from sigmahat.delta.request import Request, checked_l2, checked_rank
from sigmahat.delta.rows import as_weights
from sigmahat.delta.subnetwork import Subnetwork, choose_weights
from sigmahat.delta.variation import DeltaVariation


@dataclass(frozen=True, repr=False, eq=False)
class Delta(Predictor):
    _network: Subnetwork
    likelihood: Likelihood
    _curvature: Curvature
    _objective: Objective
    _budget: Budget
    rows: TrainingRows

    @classmethod
    @differentiating()
    def fit(
        cls,
        model: nn.Module,
        data: Any,
        *,
        likelihood: str | Likelihood,
        validation: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        groups: Any = None,
        l2: float | str = "auto",
        estimator: str | Sequence[str] = REFIT,
        curvature: str = "auto",
        rank: int | str = "auto",
        tolerance: float | None = None,
        sketch: bool = False,
        weights: str | Sequence[str] = "all",
        noise: float | Sequence[float] | None = None,
        variance: str | None = None,
        memory_gb: float | None = None,
        device: torch.device | str | None = None,
    ) -> "Delta":
        """Fit to a trained `model` and the `data` that it was trained on.

        The default estimator, `refit`, gives error bars of the bootstrap's size however the model
        was trained. `validation` rows, if there are any, help to set that size and the noise.
        `sample_weight` and `class_weight` are those of training. Rows with the same value in
        `groups` count as resampled together.
        The other estimators take `l2`, the λ in mean negative log-likelihood + (λ/2)‖ω‖², or infer
        it by marginal likelihood. `rank="auto"` doubles K until the bounds are within `tolerance`
        of σ. Where that would be slow or leave them loose, `curvature="auto"` takes `"kronecker"`
        in place of `"eigenpairs"`, which has no bounds and may ask for `validation` rows.
        Several estimators share their work: the first is used, and `using` switches.
        `weights` is `"all"`, `"last_layer"` or names of modules. The model is copied and never
        changed. `sketch=True` lets `ggn` and `jackknife` estimate a large GGN from sums of rows.
        """
        estimators = [estimator] if isinstance(estimator, str) else list(estimator)
        estimators = [REFIT if each == "auto" else each for each in estimators]
        for each in estimators or [""]:
            require_choice("estimator", each, ESTIMATORS)
        if tolerance is not None and not tolerance > 0:
            raise ValueError(f"tolerance must be positive, not {tolerance}.")
        family, module = make_likelihood(likelihood, noise, variance), _private_copy(model, device)
        request = Request(
            estimators,
            None if rank == "auto" else checked_rank(rank),
            None if l2 == "auto" else checked_l2(l2),
            tolerance,
            Budget.of(memory_gb, next(module.parameters()).device),
            sketch,
            family.needs_noise,
            curvature,
        )
        if validation is not None and not request.measures_influence:
            raise ValueError(
                f"validation= sets the size of {REFIT!r} alone. Add that estimator, or choose λ "
                "on held-out rows with tune_l2."
            )
        weighting = Weighting.of(sample_weight, class_weight, groups)
        examples = as_batches(data, room := request.budget.for_data, many_draws=True)
        rows, inputs = TrainingRows.of(data, weighting.marked(examples)), examples.sample.inputs
        choose_weights(module, weights, inputs)
        network = Subnetwork.find(module, inputs)
        examples, family = prepared(module, examples, family, weighting)
        if validation is not None:
            validation = prepared(module, rows.held_out(validation, "validation", room), family)[0]
        problem = Problem(network.derivatives(inputs), examples, family, request.budget.for_chunks)
        problem, request = settled(problem, request, validation)
        problem = problem.after_frozen_layers(request.budget.for_data)
        check_trained(problem.derivatives.module, problem.examples, family)
        trained, fitted, objective = fit_curvature(network, problem, request, validation)
        if family.needs_noise:  # every estimator has this noise
            trained = fitted.noise_model(trained)
        if family.needs_noise or noise is not None:
            fitted = fitted.without_noise()
        return cls(network, trained, fitted, objective, request.budget, rows)

    @property
    def noise_model(self) -> Likelihood:
        """The likelihood, with the noise that this estimator expects of new rows."""
        if self.estimator == REFIT:
            return self._curvature.noise_model(self.likelihood)
        return self.likelihood

    def with_seed_share(self, share: float) -> "Delta":
        """With only this share of the part of `refit`'s variance that stands for the seed."""
        return replace(self, _curvature=self._curvature.with_seed_share(share))

    @property
    def curvature(self) -> str:
        """`eigenpairs` or `kronecker`."""
        return self._curvature.name

    @property
    def room_for_data(self) -> int:
        return min(super().room_for_data, self._budget.for_data)

    @property
    def model(self) -> nn.Module:
        """The fit's own copy of the trained model."""
        return self._network.module

    @property
    def estimator(self) -> str:
        return self._curvature.estimator

    @property
    def l2(self) -> float:
        return self._curvature.l2

    @property
    def rank(self) -> int:
        """K. Kronecker curvature has one eigenvalue for each weight."""
        return min(self._curvature.rank, self._network.size)

    @property
    def eigenvalues(self) -> Tensor:
        """The top K of the matrix that the estimator inverts, descending, λ included."""
        known = self._curvature.eigenvalues()
        values = nn.functional.pad(known, (0, self.rank - len(known))) + self.l2
        return values.to(next(self.model.parameters()).dtype)

    @property
    def diagnostics(self) -> Diagnostics:
        return diagnose(self._network, self._curvature, self._objective)

    def using(
        self, *, estimator: str | None = None, rank: int | None = None, l2: float | None = None
    ) -> "Delta":
        """The same fit with a smaller K, another λ or another of its estimators. Needs no data."""
        rank = None if rank is None else checked_rank(rank)
        l2 = None if l2 is None else checked_l2(l2)
        return replace(self, _curvature=self._curvature.using(estimator, rank, l2))

    def alone(self) -> "Delta":
        """The same fit without what only its other estimators need, so that it saves small."""
        return replace(self, _curvature=self._curvature.alone())

    @differentiating()
    def tune_l2(self, validation: Any = None) -> "Delta":
        """The same fit with λ chosen by the NLL of held-out data, or else by marginal likelihood.
        `refit` has measured a better λ than that already, and keeps it."""
        curvature, l2 = self._curvature, self._curvature.damping
        if self.estimator != REFIT:
            l2 = curvature.likeliest_l2(self._network.squared_norm)
        if validation is None:
            return self.using(l2=l2)
        unseen = self.rows.held_out(validation, "validation", self.room_for_data)
        derivatives = self._network.derivatives(unseen.sample.inputs)
        examples = prepared(derivatives.module, unseen, self.likelihood)[0]
        problem = Problem(derivatives, examples, self.noise_model, self._budget.for_chunks)
        logits_for = partial(self._quantity, outputs=None, scale="logit")
        return self.using(l2=held_out.best_l2(problem, logits_for, curvature.damped(l2)))

    def predict(
        self, inputs: Any, *, outputs: Sequence[int] | None = None, scale: str = "probability"
    ) -> Prediction:
        """Error bars for all outputs, or the chosen ones. Classifiers also take `scale="logit"`."""
        return self.predict_each([self], inputs, outputs=outputs, scale=scale)[0]

    @differentiating()
    def predict_each(
        self,
        variants: Sequence["Delta"],
        inputs: Any,
        *,
        outputs: Sequence[int] | None = None,
        scale: str = "probability",
    ) -> list[Prediction]:
        """Predict for many results of `using` in one pass over the inputs."""
        if not variants or any(each._network is not self._network for each in variants):
            raise ValueError("The variants must all come from this fit's using().")
        curvatures, room = [each._curvature for each in variants], self._budget.for_chunks

        def for_batch(batch: Inputs) -> Iterator[Prediction]:
            derivatives, quantity = (
                self._network.derivatives(batch),
                self._quantity(batch, outputs, scale),
            )
            raw, stds = deviations(derivatives, batch, quantity, curvatures, room)
            for each, std in zip(variants, stds, strict=True):
                p = each._prediction(raw, std, quantity)
                yield p.shaped(self.likelihood, derivatives.module, batch) if outputs is None else p

        batches = [list(for_batch(batch)) for batch in self.rows.inputs(inputs)]
        return list(map(Prediction.joined, zip(*batches, strict=True)))

    def _prediction(self, raw: Tensor, stds: Tensor, quantity: Quantity) -> Prediction:
        std, lower, upper = stds
        if not self._curvature.has_bounds:
            limited = quantity.is_probability and self._curvature.saturates
            lower, upper = std * 0, torch.full_like(std, LARGEST_STD if limited else torch.inf)
        if quantity.is_raw and not isinstance(self.likelihood, Normal):
            return Prediction(raw[:, quantity.columns].to(std), std, std * 0, lower, upper)
        mean = self.likelihood.mean(raw)[:, quantity.columns]
        if quantity.is_probability and self._curvature.saturates:
            noise = label_noise(mean, std)
        else:
            noise = self.noise_model.noise_variance(raw)[:, quantity.columns].sqrt()
        kept = raw if self.likelihood.needs_outputs else None
        return Prediction(mean.to(std), std, noise.to(std), lower, upper, outputs=kept)

    @differentiating()
    def covariance(
        self, inputs: Any, *, outputs: Sequence[int] | None = None, scale: str = "probability"
    ) -> Tensor:
        """The joint epistemic covariance across inputs and outputs: [n, outputs, n, outputs]."""
        inputs, room = joined(list(self.rows.inputs(inputs))), self._budget.for_chunks
        derivatives = self._network.derivatives(inputs)
        quantity = self._quantity(inputs, outputs, scale)
        count = row_count(inputs) * len(quantity.columns)
        needed = count * (derivatives.size + count) * self._curvature.dtype.itemsize
        job = f"The joint covariance of {count:,} values"
        self._budget.require(needed + room, job, "pass fewer inputs or outputs")
        return joint_covariance(derivatives, inputs, quantity, self._curvature, room)

    def variation(self) -> DeltaVariation:
        quantity = partial(self._quantity, outputs=None, scale="probability")
        room = self._budget.for_chunks
        return DeltaVariation(self._network, self._curvature, self.noise_model, quantity, room)

    def sample_weights(self, count: int, seed: int = 0) -> dict[str, Tensor]:
        """Draws [count, *shape] of the chosen weights from N(ω, Σ), by name."""
        network, curvature = self._network, self._curvature
        job = f"Drawing {count:,} sets of weights"
        self._budget.require(32 * count * network.size, job, "draw fewer at a time")
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(count, network.size, generator=generator).to(network.weights)
        offsets = noise * curvature.flat_variance**0.5
        offsets[:, network.live] = curvature.root(noise[:, network.live], transposed=True).to(noise)
        chosen = trainable(network.module)
        draws = as_weights(network.weights + offsets, chosen.values())
        return {name: draw.contiguous() for name, draw in zip(chosen, draws, strict=True)}

    def _quantity(self, inputs: Inputs, outputs: Sequence[int] | None, scale: str) -> Quantity:
        derivatives, most = self._network.derivatives(inputs), self._curvature.most_rows
        return Quantity.of(self.likelihood, derivatives, inputs, most, outputs, scale)

    def stored(self) -> storage.Stored:
        parts = (self._network, self.likelihood, self._curvature, self._objective)
        return saving.pack(*parts).beside(self.rows.stored())

    @classmethod
    @differentiating()
    def restore(cls, stored: storage.Stored, model: nn.Module, memory_gb: float | None) -> "Delta":
        parts = saving.unpack(stored, _private_copy(model))
        budget = Budget.of(memory_gb, next(parts[0].module.parameters()).device)
        return cls(*parts, budget, TrainingRows.restore(stored))

    def __repr__(self) -> str:
        kind = f"rank={self.rank}" if self.curvature == EIGENPAIRS else self.curvature
        return f"Delta({self.estimator}, {self.likelihood.name}, {kind}, l2={self.l2:.3g})"


def _private_copy(model: nn.Module, device: torch.device | str | None = None) -> nn.Module:
    """Without torch.compile's wrapper, whose graphs hide the layers."""
    return working_copy(uncompiled(model), device).eval()
