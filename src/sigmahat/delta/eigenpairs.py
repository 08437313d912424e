"""Curvature as the top K eigenpairs of each matrix, with bounds for the rest."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from sigmahat.core.choices import require_choice
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.storage import Stored
from sigmahat.delta.covariance import Covariance
from sigmahat.delta.curvature import Curvature, Gauge
from sigmahat.delta.derivatives import Derivatives
from sigmahat.delta.estimators import EIGENPAIRS, ESTIMATORS, REFIT, matrices_of
from sigmahat.delta.evidence import likeliest_l2
from sigmahat.delta.influence import Influence
from sigmahat.delta.projection import Projection
from sigmahat.delta.quadratic_forms import LowRank, QuadraticForm
from sigmahat.delta.refit import covariance_with
from sigmahat.delta.spectrum import Spectrum

_SPECTRUM_FIELDS = ("complete", "trace", "residual", "lowest", "spill")
_COVARIANCE_FIELDS = ("estimator", "rank", "l2", "count", "sketched", "uneven")
_INFLUENCE_ARRAYS = ("scatter", "jitter")


@dataclass(frozen=True, eq=False)
class Eigenpairs(Curvature):
    covariance: Covariance

    name, has_bounds, most_rows = EIGENPAIRS, True, 1024

    @classmethod
    def gauge(cls, variants: Sequence[Self], derivatives: Derivatives) -> Gauge:
        return Projection([each.covariance for each in variants], derivatives)

    def root(self, rows: Tensor, transposed: bool = False) -> Tensor:
        return self.covariance.root(rows, transposed)

    def quadratic_form(self) -> QuadraticForm:
        return LowRank(self.covariance)

    @property
    def flat_variance(self) -> float:
        return self.covariance.flat_variance

    @property
    def dtype(self) -> torch.dtype:
        return self.covariance.inverted.vectors.dtype

    @property
    def estimator(self) -> str:
        return self.covariance.estimator

    @property
    def l2(self) -> float:
        return self.covariance.l2

    @property
    def damping(self) -> float:
        return self.covariance.damping

    @property
    def rank(self) -> int:
        return self.covariance.rank

    def using(self, estimator: str | None, rank: int | None, l2: float | None) -> Self:
        old = self.covariance
        if estimator is not None:
            fitted = [e for e in ESTIMATORS if set(matrices_of(e, old.uneven)) <= set(old.spectra)]
            fitted = [name for name in fitted if name != REFIT or old.influence]
            require_choice("fitted estimator", estimator, fitted)
        new = covariance_with(old, estimator=estimator or old.estimator, rank=rank or old.rank)
        for spectrum in (old.spectra[name] for name in new.matrices):
            if new.rank > len(spectrum.values) and not spectrum.complete:
                raise ValueError(
                    f"rank is {new.rank}, but the fit holds {len(spectrum.values)} eigenpairs. "
                    "Fit again with the larger rank."
                )
        new = new if l2 is None else new.damped(l2)
        spectrum = new.inverted
        rounding = torch.finfo(spectrum.vectors.dtype).eps * float(spectrum.values[0])
        if new.damping < old.damping and l2 is not None and rounding > 0.01 * new.l2:
            warnings.warn(
                f"λ = {new.l2:.2g} is too small for the precision of this fit, which was chosen "
                f"for a larger one. Fit again with l2={new.l2:.2g}.",
                stacklevel=3,
            )
        return type(self)(new)

    def damped(self, l2: float) -> Self:
        return type(self)(self.covariance.damped(l2))

    def likeliest_l2(self, squared_norm: float) -> float:
        own = self.covariance
        return likeliest_l2(own.inverted, own.rank, own.count, squared_norm)

    def with_seed_share(self, share: float) -> Self:
        influence = self.covariance.influence
        assert influence is not None
        return self.with_influence(
            replace(influence, seed=share * influence.seed, jitter=share * influence.jitter)
        )

    def with_influence(self, influence: Influence | None) -> Self:
        return type(self)(replace(self.covariance, influence=influence))

    def alone(self) -> Self:
        old = self.covariance
        spectra = {name: old.spectra[name] for name in old.matrices}
        influence = old.influence if self.estimator == REFIT else None
        return type(self)(replace(old, spectra=spectra, influence=influence))

    def noise_model(self, likelihood: Likelihood) -> Likelihood:
        influence = self.covariance.influence
        return influence.noise_model(likelihood) if influence else likelihood

    def without_noise(self) -> Self:
        influence = self.covariance.influence
        return self.with_influence(influence and replace(influence, noise_factors=[]))

    def eigenvalues(self) -> Tensor:
        return self.covariance.inverted.values[: self.rank]

    def diagnostics(self) -> dict[str, Any]:
        own = self.covariance
        spectrum, has_hessian = own.inverted, "hessian" in own.matrices
        return {
            "eigen_residual": max(own.spectra[name].residual for name in own.matrices),
            "rank_ratio": 1 + spectrum.ceiling(own.rank) / own.damping,
            "lowest_hessian_eigenvalue": spectrum.lowest + own.l2 if has_hessian else None,
            "hessian_below_l2": has_hessian and spectrum.lowest < -1e-3 * own.l2,  # or rounding
            "sketched": own.sketched and "ggn" in own.matrices,
        }

    def stored(self) -> Stored:
        own, tensors = self.covariance, dict[str, Tensor]()
        header: dict[str, Any] = {
            "covariance": {field: getattr(own, field) for field in _COVARIANCE_FIELDS},
            "spectra": {
                name: {field: getattr(spectrum, field) for field in _SPECTRUM_FIELDS}
                for name, spectrum in own.spectra.items()
            },
        }
        for name, spectrum in own.spectra.items():
            tensors |= {f"{name}/values": spectrum.values, f"{name}/vectors": spectrum.vectors}
        if own.influence:
            header["influence"] = dict(vars(own.influence))
            tensors |= {f"influence/{k}": header["influence"].pop(k) for k in _INFLUENCE_ARRAYS}
        return Stored(header, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})

    @classmethod
    def restore(cls, stored: Stored, device: torch.device) -> Self:
        header, influence = stored.header, None
        arrays = {name: torch.from_numpy(array) for name, array in stored.arrays.items()}
        spectra = {
            name: Spectrum(arrays[f"{name}/values"], arrays[f"{name}/vectors"].to(device), **fields)
            for name, fields in header["spectra"].items()
        }
        if "influence" in header:
            large = {name: arrays[f"influence/{name}"].to(device) for name in _INFLUENCE_ARRAYS}
            influence = Influence(**header["influence"] | large)
        plain = Covariance(spectra=spectra, influence=influence, **header["covariance"])
        return cls(covariance_with(plain))
