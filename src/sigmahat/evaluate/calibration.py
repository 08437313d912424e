"""Calibration on held-out rows: a temperature or a variance scale, and split-conformal regions."""

import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sigmahat.core.likelihoods import Likelihood, PerPosition
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.probabilities import label_noise
from sigmahat.core.storage import Stored
from sigmahat.evaluate.answers import answers, label_shares
from sigmahat.evaluate.conformal import (
    Scores,
    interval_thresholds,
    kept_scores,
    require_rows,
    rows_needed,
    set_thresholds,
)
from sigmahat.evaluate.variation import CalibratedVariation

_NAMED = 10


@dataclass(frozen=True, repr=False)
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
    thresholds: list[Any]
    """For each output, the largest nonconformity inside the region: of each class, or below and
    above the mean. Earlier releases kept one for them all."""
    bounded: bool = True
    """Whether a label's noise is what the epistemic part leaves. Before format 3 it was all."""
    scores: list[list[Scores]] = field(default_factory=list, repr=False)
    """For each output, what its thresholds come from. Earlier releases kept none."""

    @classmethod
    def fit(
        cls,
        p: Prediction,
        targets: Tensor,
        likelihood: Likelihood,
        level: float,
        each_tail: bool = False,
    ) -> "Calibration":
        """With `each_tail`, the two ends of an interval are set apart."""
        require_rows(len(targets), level)
        targets = likelihood.targets_for(targets.cpu(), p.mean)
        known, targets = likelihood.known(targets), likelihood.filled(targets)
        if not likelihood.classifies:
            errors, (below, above) = targets.double() - p.mean, p.predictive(likelihood).reaches()
            both = (errors / above).maximum(-errors / below)
            sides = [both, -errors / below, errors / above] if each_tail else [both]
            scores = [[kept_scores(side[k, at]) for side in sides] for at, k in enumerate(known.T)]
            scales = ((errors / p.total_std).square() * known).sum(0) / known.sum(0)
            return cls(level, 1.0, scales.clamp_min(1e-24).tolist(), [], scores=scores).at(level)
        # From the probabilities before tempering, which these rows had no hand in.
        classes = likelihood.by_class(p.mean)
        labels = _drawn_labels(label_shares(targets, likelihood, classes.shape[-1]))
        own, count = (
            -classes.view(*known.shape, -1).gather(-1, labels[..., None]),
            classes.shape[-1],
        )
        scores = [_by_class(own[k, at, 0], labels[k, at], count) for at, k in enumerate(known.T)]
        temperature = _temperature(likelihood.logits(p.mean), targets, known, likelihood)
        return cls(level, temperature, [], [], scores=scores).at(level)

    def at(self, level: float) -> "Calibration":
        if self.thresholds and level == self.level:
            return self
        if not self.scores:
            raise ValueError(
                f"An earlier sigmahat calibrated this predictor, to {self.level} alone. For other "
                "levels, calibrate it or run its study again."
            )
        find = interval_thresholds if self.variance_scale else set_thresholds
        return replace(self, level=level, thresholds=[find(each, level) for each in self.scores])

    @property
    def short_classes(self) -> list[tuple[int, int]]:
        """The output and the number of each class that has too few rows for this level."""
        outputs, needed = [] if self.variance_scale else self.scores, rows_needed(self.level)
        return [
            (output, number)
            for output, classes in enumerate(outputs)
            for number, own in enumerate(classes)
            if len(own) < needed
        ]

    def apply(self, p: Prediction, likelihood: Likelihood) -> CalibratedPrediction:
        if isinstance(likelihood, PerPosition):
            return self._at_positions(p, likelihood)
        thresholds = torch.tensor(self.thresholds, dtype=torch.float64)
        thresholds = thresholds.view(len(thresholds), -1)
        if likelihood.classifies:
            logits = likelihood.logits(p.mean) / self.temperature
            mean, noise = likelihood.mean(logits), likelihood.noise_variance(logits).sqrt()
            noise = label_noise(mean, p.epistemic_std) if self.bounded else noise
            tempered = replace(p, mean=mean.to(p.mean), aleatoric_std=noise.to(p.mean))
            classes = likelihood.by_class(p.mean)
            # The likeliest class always belongs, so that no set is empty.
            sets = (-classes <= thresholds) | (classes == classes.amax(-1, keepdim=True))
            return CalibratedPrediction(**vars(tempered), sets=sets)
        predictive = p.predictive(likelihood)
        sides = zip(thresholds.expand(-1, 2).T, predictive.reaches(), strict=True)
        below, above = ((threshold * reach).to(p.mean) for threshold, reach in sides)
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

    def predict(self, inputs: Any, level: float | None = None) -> CalibratedPrediction:
        calibration = self.calibration if level is None else _told(self.calibration.at(level))
        parts = map(self.base.predict, self.rows.inputs(inputs))
        return CalibratedPrediction.joined(calibration.apply(p, self.likelihood) for p in parts)

    def at(self, level: float) -> "Calibrated":
        return Calibrated(self.base, self.calibration.at(level))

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
    hold the target with probability `level` or more, on average over data like these. Sets do
    so within each class."""
    examples, base = (
        predictor.rows.held_out(data, "calibration", predictor.room_for_data),
        getattr(predictor, "base", predictor),
    )
    if not isinstance(base.likelihood, PerPosition):  # before the long work
        require_rows(len(examples), level)
    return Calibrated(base, _told(Calibration.fit(*answers(base, examples), level)))


def _told(calibration: Calibration) -> Calibration:
    several = len(calibration.scores) > 1
    if names := [f"{n} of label {k}" if several else str(n) for k, n in calibration.short_classes]:
        warnings.warn(short_of_rows(names, calibration.level), stacklevel=3)
    return calibration


def short_of_rows(classes: list[str], level: float) -> str:
    more = f" and {len(classes) - _NAMED:,} more" if len(classes) > _NAMED else ""
    return (
        f"Too few calibration rows to cover each of these classes at {100 * level:g}%, which takes "
        f"{rows_needed(level)} of its own: {', '.join(classes[:_NAMED])}{more}. Their sets may "
        "miss them more often."
    )


def _by_class(scores: Tensor, labels: Tensor, count: int) -> list[Scores]:
    parts = scores[labels.argsort()].split(labels.bincount(minlength=count).tolist())
    return list(map(kept_scores, parts))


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
