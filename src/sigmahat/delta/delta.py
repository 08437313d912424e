"""The Delta method: error bars from the curvature of the loss around one trained network."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core import storage
from sigmahat.core.choices import require_choice
from sigmahat.core.examples import Examples, as_examples, as_inputs, row_count
from sigmahat.core.likelihoods import Likelihood, make_likelihood, unit_rows
from sigmahat.core.modes import differentiating
from sigmahat.core.network import trainable, working_copy
from sigmahat.core.objective import Objective
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.delta import saving
from sigmahat.delta.budget import Budget
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.derivatives import Derivatives
from sigmahat.delta.diagnostics import Diagnostics, diagnose
from sigmahat.delta.estimators import ESTIMATORS
from sigmahat.delta.evidence import likeliest_l2
from sigmahat.delta.fitting import Request, fit_covariance
from sigmahat.delta.propagation import Quantity, deviations, joint_covariance
from sigmahat.delta.rows import as_weights
from sigmahat.delta.subnetwork import Subnetwork, choose_weights


@dataclass(frozen=True, repr=False, eq=False)
class Delta(Predictor):
    _network: Subnetwork
    likelihood: Likelihood
    _covariance: Covariance
    _objective: Objective
    _budget: Budget

    @classmethod
    @differentiating()
    def fit(
        cls,
        model: nn.Module,
        data: Any,
        *,
        likelihood: str,
        l2: float | str = "auto",
        estimator: str | Sequence[str] = "auto",
        rank: int | str = "auto",
        tolerance: float = 0.01,
        sketch: bool = False,
        weights: str | Sequence[str] = "all",
        noise: float | Sequence[float] | None = None,
        memory_gb: float | None = None,
        device: torch.device | str | None = None,
    ) -> "Delta":
        """Fit to a trained `model` and the `data` that it was trained on.

        `l2` is λ in mean negative log-likelihood + (λ/2)‖ω‖²; `"auto"` infers it by marginal
        likelihood. `rank="auto"` doubles K until the bounds are within `tolerance` of σ.
        Several estimators share their work: the first is used, and `using` switches. `weights` is
        `"all"`, `"last_layer"` or names of modules. The model is copied and never changed.
        `estimator="auto"` is `ggn` where that is quick, and otherwise `opg`. `sketch=True` lets a
        large GGN be estimated from random sums of its rows.
        """
        estimators = [estimator] if isinstance(estimator, str) else list(estimator)
        for each in () if estimator == "auto" else estimators or [""]:
            require_choice("estimator", each, ESTIMATORS)
        if not tolerance > 0:
            raise ValueError(f"tolerance must be positive, not {tolerance}.")
        family, module = make_likelihood(likelihood, noise), _private_copy(model, device)
        request = Request(
            [] if estimator == "auto" else estimators,
            None if rank == "auto" else _checked_rank(rank),
            None if l2 == "auto" else _checked_l2(l2),
            tolerance,
            Budget.of(memory_gb, next(module.parameters()).device),
            sketch,
        )
        examples = as_examples(data)
        choose_weights(module, weights, examples.inputs)
        network = Subnetwork.find(module, examples.inputs)
        targets = family.checked_targets(
            examples.targets, network.derivatives(examples.inputs).width
        )
        fitted = fit_covariance(network, Examples(examples.inputs, targets), family, request)
        return cls(network, *fitted, request.budget)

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
            fitted = [name for name, needs in ESTIMATORS.items() if set(needs) <= set(old.spectra)]
            require_choice("fitted estimator", estimator, fitted)
        new = replace(
            old,
            estimator=estimator or old.estimator,
            rank=old.rank if rank is None else _checked_rank(rank),
            l2=old.l2 if l2 is None else _checked_l2(l2),
        )
        for spectrum in (old.spectra[name] for name in new.matrices):
            if new.rank > len(spectrum.values) and not spectrum.complete:
                raise ValueError(
                    f"rank is {new.rank}, but the fit holds {len(spectrum.values)} eigenpairs. "
                    "Fit again with the larger rank."
                )
        spectrum = new.inverted
        rounding = torch.finfo(spectrum.vectors.dtype).eps * float(spectrum.values[0])
        if new.l2 < old.l2 and rounding > 0.01 * new.l2:
            warnings.warn(
                f"λ = {new.l2:.2g} is too small for the precision of this fit, which was chosen "
                f"for a larger one. Fit again with l2={new.l2:.2g}.",
                stacklevel=2,
            )
        return replace(self, _covariance=new)

    @differentiating()
    def tune_l2(self, validation: Any = None) -> "Delta":
        """The same fit with λ chosen by marginal likelihood, or by the NLL of held-out data."""
        covariance, norm = self._covariance, self._network.squared_norm
        l2 = likeliest_l2(covariance.inverted, covariance.rank, covariance.count, norm)
        if validation is None:
            return self.using(l2=l2)
        examples = as_examples(validation)
        derivatives = self._network.derivatives(examples.inputs)
        targets = self.likelihood.checked_targets(examples.targets, derivatives.width)
        grid = [replace(covariance, l2=l2 * 10 ** (step / 4)) for step in range(-8, 21)]
        quantity, room = self._quantity(derivatives, None, "logit"), self._budget.for_chunks
        outputs, stds = deviations(derivatives, examples.inputs, quantity, grid, room)
        score = self.likelihood.predictive_nll
        losses = [score(outputs, std.double().square(), targets.cpu()).mean() for std in stds[:, 0]]
        return self.using(l2=grid[int(torch.stack(losses).argmin())].l2)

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
        inputs, room = as_inputs(inputs), self._budget.for_chunks
        derivatives = self._network.derivatives(inputs)
        quantity = self._quantity(derivatives, outputs, scale)
        covariances = [each._covariance for each in variants]
        raw, stds = deviations(derivatives, inputs, quantity, covariances, room)
        mean, noise = self.likelihood.mean(raw), self.likelihood.noise_variance(raw).sqrt()
        if scale == "logit" and self.likelihood.classifies:
            mean, noise = raw, torch.zeros_like(raw)
        mean, noise = (each[:, quantity.columns].to(derivatives.dtype) for each in (mean, noise))
        return [Prediction(mean, std, noise, lower, upper) for std, lower, upper in stds]

    @differentiating()
    def covariance(
        self, inputs: Any, *, outputs: Sequence[int] | None = None, scale: str = "probability"
    ) -> Tensor:
        """The joint epistemic covariance across inputs and outputs: [n, outputs, n, outputs]."""
        inputs, room = as_inputs(inputs), self._budget.for_chunks
        derivatives = self._network.derivatives(inputs)
        quantity = self._quantity(derivatives, outputs, scale)
        count = row_count(inputs) * len(quantity.columns)
        needed = count * (derivatives.size + count) * self._covariance.inverted.vectors.itemsize
        job = f"The joint covariance of {count:,} values"
        self._budget.require(needed + room, job, "pass fewer inputs or outputs")
        return joint_covariance(derivatives, inputs, quantity, self._covariance, room)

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

    def _quantity(
        self, derivatives: Derivatives, outputs: Sequence[int] | None, scale: str
    ) -> Quantity:
        require_choice("scale", scale, ("probability", "logit"))
        width = self.likelihood.mean(derivatives.probe_outputs).shape[1]
        columns = (
            torch.arange(width) if outputs is None else torch.as_tensor(outputs).flatten().cpu()
        )
        whole = columns.dtype in (torch.int32, torch.int64)
        if not (whole and len(columns) and 0 <= columns.min() <= columns.max() < width):
            raise ValueError(f"outputs must list numbers from 0 to {width - 1}, not {outputs}.")
        jacobian = unit_rows if scale == "logit" else self.likelihood.mean_jacobian
        return Quantity(jacobian, columns.long())

    def stored(self) -> storage.Stored:
        parts = (self._network, self.likelihood, self._covariance, self._objective)
        return storage.Stored(*saving.pack(*parts))

    @classmethod
    @differentiating()
    def restore(cls, stored: storage.Stored, model: nn.Module, memory_gb: float | None) -> "Delta":
        parts = saving.unpack(stored, _private_copy(model))
        return cls(*parts, Budget.of(memory_gb, parts[0].weights.device))

    def __repr__(self) -> str:
        return (
            f"Delta({self.estimator}, {self.likelihood.name}, rank={self.rank}, l2={self.l2:.3g})"
        )


def _private_copy(model: nn.Module, device: torch.device | str | None = None) -> nn.Module:
    """Without torch.compile's wrapper, whose graphs hide the layers."""
    return working_copy(getattr(model, "_orig_mod", model), device).eval()


def _checked_rank(rank: Any) -> int:
    if not isinstance(rank, Integral) or int(rank) < 1:
        raise ValueError(f"rank must be a whole number of at least 1, or 'auto', not {rank!r}.")
    return int(rank)


def _checked_l2(l2: Any) -> float:
    if not isinstance(l2, Real) or not 0 < float(l2) < math.inf:
        raise ValueError(
            f"l2 must be positive, not {l2!r}: without it a network's curvature has no inverse. "
            "For a model trained with no L2 penalty, use l2='auto'."
        )
    return float(l2)
