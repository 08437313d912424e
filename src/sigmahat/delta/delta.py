"""The Delta method: error bars from the curvature of the loss around one trained network."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core import storage
from sigmahat.core.choices import require_choice
from sigmahat.core.conventions import check_trained
from sigmahat.core.examples import Batches, Inputs, joined, row_count
from sigmahat.core.likelihoods import (
    Likelihood,
    Normal,
    PerPosition,
    make_likelihood,
    unit_rows,
)
from sigmahat.core.modes import differentiating
from sigmahat.core.network import shaped_outputs, trainable, working_copy
from sigmahat.core.objective import Objective
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.probabilities import label_noise
from sigmahat.core.reading import as_batches
from sigmahat.core.targets import prepared
from sigmahat.core.training_rows import TrainingRows
from sigmahat.core.weighting import Weighting
from sigmahat.delta import held_out, saving
from sigmahat.delta.budget import Budget
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.diagnostics import Diagnostics, diagnose
from sigmahat.delta.estimators import ESTIMATORS, REFIT, matrices_of
from sigmahat.delta.evidence import likeliest_l2
from sigmahat.delta.fitting import fit_covariance
from sigmahat.delta.problem import Problem
from sigmahat.delta.propagation import Quantity, deviations, joint_covariance
from sigmahat.delta.refit import covariance_with
from sigmahat.delta.request import Request, checked_l2, checked_rank
from sigmahat.delta.rows import as_weights
from sigmahat.delta.subnetwork import Subnetwork, choose_weights
from sigmahat.delta.variation import DeltaVariation

# Outputs that get a Jacobian row each. Those at many positions also make each row cost more.
_MOST_ROWS, _MOST_ROWS_AT_POSITIONS = 1024, 256


@dataclass(frozen=True, repr=False, eq=False)
class Delta(Predictor):
    _network: Subnetwork
    likelihood: Likelihood
    _covariance: Covariance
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
        of σ. Several estimators share their work: the first is used, and `using` switches.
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
        )
        if validation is not None and not request.measures_influence:
            raise ValueError(
                f"validation= sets the size of {REFIT!r} alone. Add that estimator, or choose λ "
                "on held-out rows with tune_l2."
            )
        weighting = Weighting.of(sample_weight, class_weight, groups)
        examples = as_batches(data, request.budget.for_data, many_draws=True)
        rows, inputs = TrainingRows.of(data, examples), examples.sample.inputs
        choose_weights(module, weights, inputs)
        network = Subnetwork.find(module, inputs)
        examples, family = prepared(module, examples, family, weighting)
        check_trained(module, examples, family)
        if validation is not None:
            validation = prepared(module, rows.held_out(validation, "validation"), family)[0]
        fitted = cls(
            network, *fit_covariance(network, examples, family, request), request.budget, rows
        )
        if noise is not None:
            fitted = fitted._with_influence(noise_factors=[])
        if validation is not None:
            fitted = fitted._sized_on(validation, examples)
        if family.needs_noise:  # every estimator has this noise
            fitted = replace(fitted, likelihood=fitted._refit.noise_model)
            fitted = fitted._with_influence(noise_factors=[])
        return fitted

    def _sized_on(self, validation: Batches, training: Batches) -> "Delta":
        refit, influence = self._refit, self._covariance.influence
        assert influence is not None

        def stds_for(inputs: Inputs) -> Tensor:
            return refit.predict(inputs).epistemic_std.flatten(1)

        module = self._network.derivatives(training.sample.inputs).module
        sized = held_out.sized(influence, module, refit.noise_model, stds_for, validation, training)
        return replace(self, _covariance=replace(self._covariance, influence=sized))

    def _with_influence(self, **changes: Any) -> "Delta":
        if not (influence := self._covariance.influence):
            return self
        changed = replace(self._covariance, influence=replace(influence, **changes))
        return replace(self, _covariance=changed)

    @property
    def _refit(self) -> "Delta":
        return self.using(estimator=REFIT)

    @property
    def noise_model(self) -> Likelihood:
        """The likelihood, with the noise that this estimator expects of new rows."""
        influence = self._covariance.influence
        if influence and self.estimator == REFIT:
            return influence.noise_model(self.likelihood)
        return self.likelihood

    def with_seed_share(self, share: float) -> "Delta":
        """With only this share of the part of `refit`'s variance that stands for the seed."""
        influence = self._covariance.influence
        assert influence is not None
        return self._with_influence(seed=share * influence.seed, jitter=share * influence.jitter)

    @property
    def model(self) -> nn.Module:
        """The fit's own copy of the trained model."""
        return self._network.module

    @property
    def estimator(self) -> str:
        return self._covariance.estimator

    @property
    def l2(self) -> float:
        return self._covariance.l2

    @property
    def rank(self) -> int:
        return min(self._covariance.rank, self._network.size)

    @property
    def eigenvalues(self) -> Tensor:
        """The top K of the matrix that the estimator inverts, descending, λ included."""
        known = self._covariance.inverted.values[: self.rank]
        values = nn.functional.pad(known, (0, self.rank - len(known))) + self.l2
        return values.to(self._network.weights.dtype)

    @property
    def diagnostics(self) -> Diagnostics:
        return diagnose(self._network, self._covariance, self._objective)

    def using(
        self, *, estimator: str | None = None, rank: int | None = None, l2: float | None = None
    ) -> "Delta":
        """The same fit with a smaller K, another λ or another of its estimators. Needs no data."""
        old = self._covariance
        if estimator is not None:
            fitted = [e for e in ESTIMATORS if set(matrices_of(e, old.uneven)) <= set(old.spectra)]
            fitted = [name for name in fitted if name != REFIT or old.influence]
            require_choice("fitted estimator", estimator, fitted)
        new = covariance_with(
            old,
            estimator=estimator or old.estimator,
            rank=old.rank if rank is None else checked_rank(rank),
        )
        for spectrum in (old.spectra[name] for name in new.matrices):
            if new.rank > len(spectrum.values) and not spectrum.complete:
                raise ValueError(
                    f"rank is {new.rank}, but the fit holds {len(spectrum.values)} eigenpairs. "
                    "Fit again with the larger rank."
                )
        new = new if l2 is None else new.damped(checked_l2(l2))
        spectrum = new.inverted
        rounding = torch.finfo(spectrum.vectors.dtype).eps * float(spectrum.values[0])
        if new.damping < old.damping and l2 is not None and rounding > 0.01 * new.l2:
            warnings.warn(
                f"λ = {new.l2:.2g} is too small for the precision of this fit, which was chosen "
                f"for a larger one. Fit again with l2={new.l2:.2g}.",
                stacklevel=2,
            )
        return replace(self, _covariance=new)

    def alone(self) -> "Delta":
        """The same fit without what only its other estimators need, so that it saves small."""
        old = self._covariance
        spectra = {name: old.spectra[name] for name in old.matrices}
        influence = old.influence if self.estimator == REFIT else None
        return replace(self, _covariance=replace(old, spectra=spectra, influence=influence))

    @differentiating()
    def tune_l2(self, validation: Any = None) -> "Delta":
        """The same fit with λ chosen by the NLL of held-out data, or else by marginal likelihood.
        `refit` has measured a better λ than that already, and keeps it."""
        covariance, norm = self._covariance, self._network.squared_norm
        l2 = covariance.damping
        if self.estimator != REFIT:
            l2 = likeliest_l2(covariance.inverted, covariance.rank, covariance.count, norm)
        if validation is None:
            return self.using(l2=l2)
        unseen = self.rows.held_out(validation, "validation")
        derivatives = self._network.derivatives(unseen.sample.inputs)
        examples = prepared(derivatives.module, unseen, self.likelihood)[0]
        problem = Problem(derivatives, examples, self.noise_model, self._budget.for_chunks)
        logits_for = partial(self._quantity, outputs=None, scale="logit")
        return self.using(l2=held_out.best_l2(problem, logits_for, covariance.damped(l2)))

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
        covariances, room = [each._covariance for each in variants], self._budget.for_chunks

        def for_batch(batch: Inputs) -> Iterator[Prediction]:
            derivatives, quantity = (
                self._network.derivatives(batch),
                self._quantity(batch, outputs, scale),
            )
            raw, stds = deviations(derivatives, batch, quantity, covariances, room)
            for each, std in zip(variants, stds, strict=True):
                p = each._prediction(raw, std, quantity)
                yield p.shaped(self.likelihood, derivatives.module, batch) if outputs is None else p

        batches = [list(for_batch(batch)) for batch in self.rows.inputs(inputs)]
        return list(map(Prediction.joined, zip(*batches, strict=True)))

    def _prediction(self, raw: Tensor, stds: Tensor, quantity: Quantity) -> Prediction:
        std, lower, upper = stds
        if quantity.is_raw and not isinstance(self.likelihood, Normal):
            return Prediction(raw[:, quantity.columns].to(std), std, std * 0, lower, upper)
        mean = self.likelihood.mean(raw)[:, quantity.columns]
        if quantity.is_probability and self._covariance.saturates:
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
        needed = count * (derivatives.size + count) * self._covariance.inverted.vectors.itemsize
        job = f"The joint covariance of {count:,} values"
        self._budget.require(needed + room, job, "pass fewer inputs or outputs")
        return joint_covariance(derivatives, inputs, quantity, self._covariance, room)

    def variation(self) -> DeltaVariation:
        quantity = partial(self._quantity, outputs=None, scale="probability")
        room = self._budget.for_chunks
        return DeltaVariation(self._network, self._covariance, self.noise_model, quantity, room)

    def sample_weights(self, count: int, seed: int = 0) -> dict[str, Tensor]:
        """Draws [count, *shape] of the chosen weights from N(ω, Σ), by name."""
        network, covariance = self._network, self._covariance
        job = f"Drawing {count:,} sets of weights"
        self._budget.require(32 * count * network.size, job, "draw fewer at a time")
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(count, network.size, generator=generator).to(network.weights)
        offsets = noise * covariance.flat_variance**0.5
        offsets[:, network.live] = covariance.root(noise[:, network.live], transposed=True).to(
            noise
        )
        chosen = trainable(network.module)
        draws = as_weights(network.weights + offsets, chosen.values())
        return {name: draw.contiguous() for name, draw in zip(chosen, draws, strict=True)}

    def _quantity(self, inputs: Inputs, outputs: Sequence[int] | None, scale: str) -> Quantity:
        require_choice("scale", scale, ("probability", "logit"))
        family, module = self.likelihood, self._network.derivatives(inputs).module
        width = family.mean(shaped_outputs(module, inputs).reshape(2, -1)).shape[1]
        columns = (
            torch.arange(width) if outputs is None else torch.as_tensor(outputs).flatten().cpu()
        )
        whole = columns.dtype in (torch.int32, torch.int64)
        if not (whole and len(columns) and 0 <= columns.min() <= columns.max() < width):
            raise ValueError(f"outputs must list numbers from 0 to {width - 1}, not {outputs}.")
        most = _MOST_ROWS_AT_POSITIONS if isinstance(family, PerPosition) else _MOST_ROWS
        if scale == "logit":
            return Quantity(torch.clone, unit_rows, columns.long(), False, len(columns) > most)
        return Quantity(
            family.mean,
            family.mean_jacobian,
            columns.long(),
            family.classifies,
            len(columns) > most,
        )

    def stored(self) -> storage.Stored:
        parts = (self._network, self.likelihood, self._covariance, self._objective)
        return storage.Stored(*saving.pack(*parts)).beside(self.rows.stored())

    @classmethod
    @differentiating()
    def restore(cls, stored: storage.Stored, model: nn.Module, memory_gb: float | None) -> "Delta":
        parts = saving.unpack(stored, _private_copy(model))
        budget = Budget.of(memory_gb, parts[0].weights.device)
        return cls(*parts, budget, TrainingRows.restore(stored))

    def __repr__(self) -> str:
        return (
            f"Delta({self.estimator}, {self.likelihood.name}, rank={self.rank}, l2={self.l2:.3g})"
        )


def _private_copy(model: nn.Module, device: torch.device | str | None = None) -> nn.Module:
    """Without torch.compile's wrapper, whose graphs hide the layers."""
    return working_copy(getattr(model, "_orig_mod", model), device).eval()
