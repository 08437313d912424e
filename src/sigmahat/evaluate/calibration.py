"""Calibration on held-out rows: a temperature or a variance scale, and split-conformal regions."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.likelihoods import Likelihood, PerPosition
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.probabilities import label_noise
from sigmahat.core.storage import Stored
from sigmahat.evaluate.answers import answers, label_shares
from sigmahat.evaluate.variation import CalibratedVariation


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
        targets = likelihood.targets_for(targets.cpu(), p.mean)
        known, targets = likelihood.known(targets), likelihood.filled(targets)
        if not likelihood.classifies:
            errors, (below, above) = targets.double() - p.mean, p.predictive(likelihood).reaches()
            thresholds = _thresholds((errors / above).maximum(-errors / below), known, level)
            scales = ((errors / p.total_std).square() * known).sum(0) / known.sum(0)
            return cls(level, 1.0, scales.clamp_min(1e-24).tolist(), thresholds)
        # From the probabilities before tempering, which these rows had no hand in.
        classes = likelihood.by_class(p.mean)
        labels = _drawn_labels(label_shares(targets, likelihood, classes.shape[-1]))
        scores = -classes.view(*known.shape, -1).gather(-1, labels[..., None])[..., 0]
        thresholds = _thresholds(scores, known, level)
        temperature = _temperature(likelihood.logits(p.mean), targets, known, likelihood)
        return cls(level, temperature, [], thresholds)

    def apply(self, p: Prediction, likelihood: Likelihood) -> CalibratedPrediction:
        if isinstance(likelihood, PerPosition):
            return self._at_positions(p, likelihood)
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
        predictive = p.predictive(likelihood)
        below, above = ((thresholds * reach).to(p.mean) for reach in predictive.reaches())
        lower, upper = predictive.possible(p.mean - below, p.mean + above)
        scaled = p.widened(p.mean.new_tensor(self.variance_scale).sqrt())
        return CalibratedPrediction(**vars(scaled), lower=lower, upper=upper)

    def _at_positions(self, p: Prediction, likelihood: PerPosition) -> CalibratedPrediction:
        def as_given(rows: Tensor) -> Tensor:
            whole = rows if rows.ndim > 2 else likelihood.unrolled(rows, len(p.mean))
            return whole.reshape(*p.mean.shape, *rows.shape[2:])

        return self.apply(p.mapped(likelihood.rows), likelihood.each).mapped(as_given)


@dataclass(repr=False, eq=False)
class Calibrated(Predictor):
    base: Predictor
    calibration: Calibration

    def __post_init__(self) -> None:
        self.likelihood, self.rows = self.base.likelihood, self.base.rows

    def predict(self, inputs: Any) -> CalibratedPrediction:
        parts = map(self.base.predict, self.rows.inputs(inputs))
        return CalibratedPrediction.joined(
            self.calibration.apply(p, self.likelihood) for p in parts
        )

    def variation(self) -> CalibratedVariation:
        scales = self.calibration.temperature, self.calibration.variance_scale
        return CalibratedVariation(self.base.variation(), self.likelihood, *scales)

    @property
    def room_for_data(self) -> int:
        return self.base.room_for_data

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
        predictor.rows.held_out(data, "calibration", predictor.room_for_data),
        getattr(predictor, "base", predictor),
    )
    if not isinstance(base.likelihood, PerPosition):  # before the long work
        _conformal_rank(len(examples), level)
    return Calibrated(base, Calibration.fit(*answers(base, examples), level))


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


def _thresholds(scores: Tensor, known: Tensor, level: float) -> list[float]:
    """For each column, from the rows that have its target."""
    columns = (column[kept] for column, kept in zip(scores.T, known.T, strict=True))
    return [float(each.kthvalue(_conformal_rank(len(each), level)).values) for each in columns]


def _drawn_labels(shares: Tensor) -> Tensor:
    """A soft label stands for a class drawn from it."""
    races = torch.empty_like(shares).exponential_(generator=torch.Generator().manual_seed(0))
    return (shares / races).nan_to_num(0).argmax(-1)


def _temperature(logits: Tensor, targets: Tensor, known: Tensor, likelihood: Likelihood) -> float:
    from scipy.optimize import minimize_scalar  # slow to import, and prediction has no use for it

    def loss(log_temperature: float) -> float:
        # One more example, of unknown class: rows that are all right would drive it to zero.
        tempered = logits / math.exp(log_temperature)
        unknown = -likelihood.by_class(likelihood.mean(tempered)).clamp_min(1e-300).log().mean()
        return float(likelihood.nll(tempered, targets, known).sum() + unknown)

    return math.exp(minimize_scalar(loss, bounds=(-4, 4), method="bounded").x)
