"""How good a prediction and its error bars are, given the true targets.

The few that scikit-learn also has are computed here, as it takes seconds to import.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.storage import Array
from sigmahat.evaluate.answers import answers, label_shares
from sigmahat.evaluate.calibration import CalibratedPrediction

LEVEL = 0.95
BINS = 15
Curve = tuple[Array, Array]


class _Labels(NamedTuple):
    classes: Tensor
    shares: Tensor
    """The predicted and the true probabilities [n, labels, classes]."""
    known: Tensor

    @classmethod
    def of(cls, p: Prediction, targets: Tensor, likelihood: Likelihood) -> "_Labels":
        classes = likelihood.by_class(p.mean.double())
        shares = label_shares(targets, likelihood, classes.shape[-1])
        return cls(classes.view_as(shares), shares, likelihood.known(targets))

    def errors(self) -> Tensor:
        """The share of each example's labels that are wrong, or NaN if it has none."""
        wrong = self.classes.argmax(-1) != self.shares.argmax(-1)
        return (wrong & self.known).sum(1).double() / self.known.sum(1)


def quality(predictor: Predictor, data: Any) -> dict[str, float]:
    """The scores of any predictor on `data` that it has not seen."""
    return scores(*answers(predictor, predictor.rows.examples(data, predictor.room_for_data)))


def scores(p: Prediction, targets: Tensor, likelihood: Likelihood) -> dict[str, float]:
    """With several targets or labels, means over those that are not missing."""
    targets = likelihood.targets_for(targets.cpu(), p.mean)
    if not likelihood.known(targets).any():
        raise ValueError("Every target is missing, so there is nothing to score.")
    values = (_classification if likelihood.classifies else _regression)(p, targets, likelihood)
    if isinstance(p, CalibratedPrediction):
        values |= _conformal(p, targets, likelihood)
    return {name: float(value) for name, value in values.items()}


def curves(p: Prediction, targets: Tensor, likelihood: Likelihood) -> dict[str, Curve]:
    targets = likelihood.targets_for(targets.cpu(), p.mean)
    if not likelihood.classifies:
        levels = np.linspace(0.05, 0.95, 19)
        lower, upper = p.predictive(likelihood).intervals(levels.tolist())
        inside = ((lower <= targets) & (targets <= upper))[:, likelihood.known(targets)]
        return {"calibration": (levels, inside.double().mean(1).numpy())}
    classes, shares, known = labels = _Labels.of(p, targets, likelihood)
    confidence, guess = classes[known].max(-1)
    right = (guess == shares.argmax(-1)[known]).numpy()
    stated = confidence.flatten().numpy()
    deciles = np.percentile(stated, np.linspace(0, 1, 11) * 100)[1:-1]
    _, stated, accuracy = _by_bin(np.searchsorted(deciles, stated), stated, right)
    risks = _risks(labels.errors(), doubt(p, likelihood))
    kept = np.unique(np.ceil(np.linspace(0.02, 1, 50) * len(risks)).astype(int))
    return {
        "reliability": (stated, accuracy),
        "risk_coverage": (kept / len(risks), risks[kept - 1]),
    }


def doubt(p: Prediction, likelihood: Likelihood) -> Tensor:
    """The uncertainty score [n]. A lone network has none, and goes by its entropy or its noise."""
    return p.score if p.epistemic_std.any() else total_doubt(p, likelihood)


def total_doubt(p: Prediction, likelihood: Likelihood) -> Tensor:
    return likelihood.entropy(p.mean.double()) if likelihood.classifies else p.total_std.norm(dim=1)


def unfamiliarity(
    familiar: Prediction, unfamiliar: Prediction, likelihood: Likelihood
) -> dict[str, float]:
    """By the uncertainty score; and as `total_…`, by the entropy or the total σ."""
    by_score = detection(doubt(familiar, likelihood), doubt(unfamiliar, likelihood))
    in_total = detection(total_doubt(familiar, likelihood), total_doubt(unfamiliar, likelihood))
    return by_score | {f"total_{name}": value for name, value in in_total.items()}


def detection(familiar: Tensor, unfamiliar: Tensor) -> dict[str, float]:
    """How well doubt tells them apart. `fpr95` is the share of unfamiliar inputs let through by
    the threshold that accepts 95% of the familiar ones."""
    known, others = np.sort(familiar.numpy()), unfamiliar.numpy()
    if np.isnan(known).any() or np.isnan(others).any():
        raise ValueError("Some uncertainty scores are NaN. Check the inputs that were predicted.")
    below, up_to = np.searchsorted(known, others, "left"), np.searchsorted(known, others, "right")
    return {
        "auroc": float((below + up_to).mean() / 2 / len(known)),  # a tie counts half
        "fpr95": float((below / len(known) < 0.95).mean()),
    }


def _classification(p: Prediction, targets: Tensor, likelihood: Likelihood) -> dict[str, Any]:
    every = _Labels.of(p, targets, likelihood)
    known, errors = every.known, every.errors()
    classes, shares = every.classes[known], every.shares[known]
    labels = shares.argmax(1)
    losses = likelihood.losses(likelihood.logits(p.mean), likelihood.filled(targets))
    values = {
        "accuracy": (classes.argmax(1) == labels).double().mean(),
        **_auc(p, every),
        "nll": losses[known].mean(),
        "brier": (classes - shares).square().sum(1).mean(),
        "ece": _calibration_error(classes, labels),
        "aurc": _risks(errors, doubt(p, likelihood)).mean(),
        "entropy": likelihood.entropy(p.mean.double()).mean(),
    }
    if p.epistemic_std.any():
        values["mutual_information"] = _information(p, likelihood).mean()
        groups = {"score_right": p.score[errors == 0], "score_wrong": p.score[errors > 0]}
        values |= {name: score.mean() for name, score in groups.items() if len(score)}
    return values


def _auc(p: Prediction, labels: _Labels) -> dict[str, Any]:
    """The mean over the classes, or the labels, for which there are rows with and without."""
    shares, found = labels.shares, []
    is_own = (
        shares[:, 0] > 0.5 if shares.shape[1:] == (1, p.mean.shape[1]) else shares[..., 1] > 0.5
    )
    known = labels.known.expand_as(is_own)
    for at in ((is_own & known).any(0) & (~is_own & known).any(0)).nonzero().flatten():
        values, own = p.mean[known[:, at], at], is_own[known[:, at], at]
        found.append(detection(values[~own], values[own])["auroc"])
    return {"auc": np.mean(found)} if found else {}


def _calibration_error(classes: Tensor, labels: Tensor) -> float:
    confidence, guess = classes.max(1)
    bins = (confidence * BINS).long().numpy()
    shares, stated, accuracy = _by_bin(bins, confidence.numpy(), (guess == labels).numpy())
    return float(shares @ np.abs(accuracy - stated))


def _by_bin(bins: Array, confidence: Array, right: Array) -> tuple[Array, Array, Array]:
    """For each bin that is not empty: its share of the answers, their confidence and accuracy."""
    _, bins, counts = np.unique(bins, return_inverse=True, return_counts=True)
    stated, accuracy = (np.bincount(bins, each) / counts for each in (confidence, right))
    return counts / len(bins), stated, accuracy


def _risks(errors: Tensor, doubts: Tensor) -> Array:
    """The error rate among the 1, 2, … n least doubted examples."""
    ranked = errors[doubts.argsort(stable=True)]
    known = ranked[~ranked.isnan()].numpy()
    return known.cumsum() / np.arange(1, len(known) + 1)


def _information(p: Prediction, likelihood: Likelihood) -> Tensor:
    """Without members to take it from, to second order in σ: Σ σ² / 2p, at most the entropy."""
    if p.information is not None:
        return p.information
    classes = likelihood.by_class(p.mean.double()).clamp_min(1e-30)
    variance = p.epistemic_std.double().square().view(*p.mean.shape, *[1] * (classes.ndim - 2))
    return (variance / classes / 2).flatten(1).sum(1).minimum(likelihood.entropy(p.mean.double()))


def _regression(p: Prediction, targets: Tensor, likelihood: Likelihood) -> dict[str, Any]:
    known, targets, predictive = (
        likelihood.known(targets),
        likelihood.filled(targets),
        p.predictive(likelihood),
    )
    squares = (targets.double() - p.mean.double()).square()
    (lower,), (upper,) = predictive.intervals([LEVEL])
    return {
        "rmse": ((squares * known).sum(0) / known.sum(0)).sqrt().nanmean(),
        "nll": predictive.losses(targets)[known].mean(),
        "crps": predictive.crps(targets)[known].mean(),
        "coverage": ((lower <= targets) & (targets <= upper))[known].double().mean(),
        "width": (upper - lower)[known].mean(),
    }


def regions(
    p: CalibratedPrediction, targets: Tensor, likelihood: Likelihood
) -> tuple[Tensor, Tensor]:
    """Whether each target [n, targets] is in its conformal set or interval, and that one's size."""
    if p.sets is not None:
        sets = p.sets.view(*likelihood.known(targets).shape, -1)
        return (sets * label_shares(targets, likelihood, sets.shape[-1])).sum(-1), sets.sum(-1)
    assert p.lower is not None
    assert p.upper is not None
    return (p.lower <= targets) & (targets <= p.upper), p.upper - p.lower


def _conformal(p: CalibratedPrediction, targets: Tensor, likelihood: Likelihood) -> dict[str, Any]:
    known, (inside, size) = likelihood.known(targets), regions(p, targets, likelihood)
    return {
        "conformal_coverage": inside[known].double().mean(),
        "conformal_size": size[known].double().mean(),
    }
