"""How good a prediction and its error bars are, given the true targets.

The few that scikit-learn also has are computed here, as it takes seconds to import.
"""

from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmahat.core.likelihoods import Likelihood, normal_nll
from sigmahat.core.prediction import Prediction, Predictor
from sigmahat.core.storage import Array
from sigmahat.evaluate.calibration import CalibratedPrediction

LEVEL = 0.95
BINS = 15
Curve = tuple[Array, Array]


def quality(predictor: Predictor, data: Any) -> dict[str, float]:
    """The scores of any predictor on `data` that it has not seen."""
    examples = predictor.rows.examples(data)
    return scores(predictor.predict(examples.inputs), examples.targets, predictor.likelihood)


def scores(p: Prediction, targets: Tensor, likelihood: Likelihood) -> dict[str, float]:
    """With several targets or labels, means over them."""
    targets = likelihood.targets_for(targets.cpu(), p.mean)
    values = (
        _classification(p, targets, likelihood)
        if likelihood.classifies
        else _regression(p, targets)
    )
    if isinstance(p, CalibratedPrediction):
        values |= _conformal(p, targets)
    return {name: float(value) for name, value in values.items()}


def curves(p: Prediction, targets: Tensor, likelihood: Likelihood) -> dict[str, Curve]:
    targets = likelihood.targets_for(targets.cpu(), p.mean)
    if not likelihood.classifies:
        levels, z = np.linspace(0.05, 0.95, 19), ((targets - p.mean) / p.total_std).abs().numpy()
        return {"calibration": (levels, np.array([(z <= _reach(a)).mean() for a in levels]))}
    confidence, guess = likelihood.by_class(p.mean).double().max(-1)
    right = (guess == targets.round()).flatten().numpy()
    stated = confidence.flatten().numpy()
    deciles = np.percentile(stated, np.linspace(0, 1, 11) * 100)[1:-1]
    _, stated, accuracy = _by_bin(np.searchsorted(deciles, stated), stated, right)
    risks = _risks(p, targets, likelihood)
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
    mean = p.mean.double()
    classes, labels = likelihood.by_class(mean).flatten(0, -2), targets.round().long().flatten()
    wrong = _errors(p, targets, likelihood) > 0
    values = {
        "accuracy": (classes.argmax(1) == labels).double().mean(),
        "nll": likelihood.nll(likelihood.logits(p.mean), targets).sum() / len(labels),
        "brier": (classes - torch.eye(classes.shape[1])[labels]).square().sum(1).mean(),
        "ece": _calibration_error(classes, labels),
        "aurc": _risks(p, targets, likelihood).mean(),
        "entropy": likelihood.entropy(mean).mean(),
    }
    if p.epistemic_std.any():
        values["mutual_information"] = _information(p, likelihood).mean()
        groups = {"score_right": p.score[~wrong], "score_wrong": p.score[wrong]}
        values |= {name: score.mean() for name, score in groups.items() if len(score)}
    return values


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


def _errors(p: Prediction, targets: Tensor, likelihood: Likelihood) -> Tensor:
    """The share of each example's labels that are wrong."""
    wrong = likelihood.by_class(p.mean).argmax(-1) != targets.round()
    return wrong.view(len(wrong), -1).double().mean(1)


def _risks(p: Prediction, targets: Tensor, likelihood: Likelihood) -> Array:
    """The error rate among the 1, 2, … n least doubted examples."""
    errors = _errors(p, targets, likelihood)[doubt(p, likelihood).argsort(stable=True)].numpy()
    return errors.cumsum() / np.arange(1, len(errors) + 1)


def _information(p: Prediction, likelihood: Likelihood) -> Tensor:
    """Without members to take it from, to second order in σ: Σ σ² / 2p, at most the entropy."""
    if p.information is not None:
        return p.information
    classes = likelihood.by_class(p.mean.double()).clamp_min(1e-30)
    variance = p.epistemic_std.double().square().view(*p.mean.shape, *[1] * (classes.ndim - 2))
    return (variance / classes / 2).flatten(1).sum(1).minimum(likelihood.entropy(p.mean.double()))


def _regression(p: Prediction, targets: Tensor) -> dict[str, Any]:
    errors, std = targets.double() - p.mean.double(), p.total_std.double()
    z, reach = errors / std, _reach(LEVEL)
    density = (-z.square() / 2).exp() / (2 * np.pi) ** 0.5
    return {
        "rmse": errors.square().mean(0).sqrt().mean(),
        "nll": normal_nll(errors.square(), std.square()).mean() / errors.shape[1],
        "crps": (std * (z * torch.erf(z / 2**0.5) + 2 * density - np.pi**-0.5)).mean(),
        "coverage": (z.abs() <= reach).double().mean(),
        "width": 2 * reach * std.mean(),
    }


def _reach(level: float) -> float:
    """Half the width of a normal's central interval, in standard deviations."""
    return NormalDist().inv_cdf(0.5 + level / 2)


def _conformal(p: CalibratedPrediction, targets: Tensor) -> dict[str, Any]:
    if p.sets is not None:
        inside, size = p.sets.gather(-1, targets.round().long()[..., None]), p.sets.sum(-1)
    else:
        assert p.lower is not None
        assert p.upper is not None
        inside, size = (p.lower <= targets) & (targets <= p.upper), p.upper - p.lower
    return {"conformal_coverage": inside.double().mean(), "conformal_size": size.double().mean()}
