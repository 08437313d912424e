"""Calibration on held-out rows: a temperature or a variance scale, and split-conformal regions."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.probabilities import label_noise
from sigmahat.core.storage import Stored


@dataclass(frozen=True)
class CalibratedPrediction(Prediction):
    lower: Tensor | None = None
    upper: Tensor | None = None
    """For regression, an interval [n, outputs] that holds the target at the chosen level."""
    sets: Tensor | None = None
    """For classifiers, whether each class is in a set that holds the label at the chosen level:
    [n, classes], or for `bernoulli` [n, labels, 2]."""

    def rescaled(self, scale: Tensor, offset: Tensor) -> "CalibratedPrediction":
        ends = {"lower": self.lower, "upper": self.upper}
        moved = {name: end * scale + offset for name, end in ends.items() if end is not None}
        return CalibratedPrediction(**vars(super().rescaled(scale, offset)) | moved)


@dataclass(frozen=True)
class Calibration:
    level: float
    temperature: float
    """Divides a classifier's logits."""
    variance_scale: list[float]
    """Multiplies both parts of each output's variance, in regression."""
    thresholds: list[float]
    """For each output, the largest nonconformity inside the region."""
    bounded: bool = True
    """Whether a label's noise is what the epistemic part leaves. Before format 3 it was all."""

    @classmethod
    def fit(
        cls, p: Prediction, targets: Tensor, likelihood: Likelihood, level: float
    ) -> "Calibration":
        place = _conformal_rank(len(targets), level)
        targets = likelihood.targets_for(targets.cpu(), p.mean)
        if not likelihood.classifies:
            scores = ((targets.double() - p.mean) / p.total_std).abs()
            thresholds = scores.kthvalue(place, dim=0).values.tolist()
            return cls(level, 1.0, scores.square().mean(0).clamp_min(1e-24).tolist(), thresholds)
        if (targets % 1).any():
            raise ValueError("Class sets need labels of 0 or 1. Round the calibration targets.")
        # From the probabilities before tempering, which these rows had no hand in.
        scores = (
            -likelihood.by_class(p.mean)
            .gather(-1, targets.long()[..., None])
            .view(len(targets), -1)
        )
        temperature = _temperature(likelihood.logits(p.mean), targets, likelihood)
        return cls(level, temperature, [], scores.kthvalue(place, dim=0).values.tolist())

    def apply(self, p: Prediction, likelihood: Likelihood) -> CalibratedPrediction:
        thresholds = torch.tensor(self.thresholds, dtype=torch.float64)
        if likelihood.classifies:
            logits = likelihood.logits(p.mean) / self.temperature
            mean, noise = likelihood.mean(logits), likelihood.noise_variance(logits).sqrt()
            noise = label_noise(mean, p.epistemic_std) if self.bounded else noise
            tempered = replace(p, mean=mean.to(p.mean), aleatoric_std=noise.to(p.mean))
            classes = likelihood.by_class(p.mean)
            # The likeliest class always belongs, so that no set is empty.
            sets = (-classes <= thresholds[:, None]) | (classes == classes.amax(-1, keepdim=True))
            return CalibratedPrediction(**vars(tempered), sets=sets)
        reach = (thresholds * p.total_std).to(p.mean)
        scaled = p.widened(p.mean.new_tensor(self.variance_scale).sqrt())
        return CalibratedPrediction(**vars(scaled), lower=p.mean - reach, upper=p.mean + reach)


@dataclass(repr=False, eq=False)
class Calibrated(Predictor):
    base: Predictor
    calibration: Calibration

    def __post_init__(self) -> None:
        self.likelihood, self.rows = self.base.likelihood, self.base.rows

    def predict(self, inputs: Any) -> CalibratedPrediction:
        return self.calibration.apply(self.base.predict(inputs), self.likelihood)

    def stored(self) -> Stored:
        header = {"method": "calibrated", "calibration": vars(self.calibration)}
        return Stored.nesting(header, {"base": self.base.stored()})

    @classmethod
    def restore(cls, stored: Stored, base: Predictor) -> "Calibrated":
        return cls(base, Calibration(**{"bounded": False} | stored.header["calibration"]))

    def __repr__(self) -> str:
        return f"Calibrated({self.base!r}, level={self.calibration.level})"


def calibrate(predictor: Predictor, data: Any, level: float = 0.9) -> Calibrated:
    """Calibrate on `data` that the predictor was not trained on. Intervals and class sets then
    hold the target with probability `level` or more, on average over data like these."""
    examples, base = (
        predictor.rows.held_out(data, "calibration"),
        getattr(predictor, "base", predictor),
    )
    _conformal_rank(len(examples), level)
    p = base.predict(examples.inputs)
    return Calibrated(base, Calibration.fit(p, examples.targets, base.likelihood, level))


def rows_needed(level: float) -> int:
    return math.ceil(round(level / (1 - level), 9))


def _conformal_rank(count: int, level: float) -> int:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability between 0 and 1, such as 0.9, not {level}.")
    if count < rows_needed(level):
        raise ValueError(
            f"A level of {level} needs at least {rows_needed(level)} calibration rows, and there "
            f"are {count}. Hold out more rows, or lower the level."
        )
    return math.ceil(round((count + 1) * level, 9))


def _temperature(logits: Tensor, targets: Tensor, likelihood: Likelihood) -> float:
    from scipy.optimize import minimize_scalar  # slow to import, and prediction has no use for it

    def loss(log_temperature: float) -> float:
        # One more example, of unknown class: rows that are all right would drive it to zero.
        tempered = logits / math.exp(log_temperature)
        unknown = -likelihood.by_class(likelihood.mean(tempered)).clamp_min(1e-300).log().mean()
        return float(likelihood.nll(tempered, targets).sum() + unknown)

    return math.exp(minimize_scalar(loss, bounds=(-4, 4), method="bounded").x)
