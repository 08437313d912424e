import math

import numpy as np
import pytest
import torch
from cases import mlp, problem
from scipy.integrate import quad
from scipy.stats import norm
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score, roc_curve

import sigmahat as sh
from sigmahat.core.likelihoods import make_likelihood
from sigmahat.evaluate import metrics
from sigmahat.evaluate.dropout import RATE, MonteCarloDropout, with_dropout
from sigmahat.evaluate.shifts import resembling, shifted


def prediction(mean, epistemic, aleatoric=0.0):
    mean = torch.tensor(mean).double()
    epistemic, aleatoric = (
        torch.tensor(each).double().expand_as(mean) for each in (epistemic, aleatoric)
    )
    return sh.Prediction(mean, epistemic, aleatoric, epistemic, epistemic)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_classification_scores_by_hand(likelihood):
    ones = [0.9, 0.9, 0.25, 0.6]
    spread = [0.01, 0.04, 0.02, 0.03]
    labels = torch.tensor([1, 0, 0, 1])
    mean = [[1 - p, p] if likelihood == "categorical" else [p] for p in ones]
    p, family = prediction(mean, [[s] for s in spread]), make_likelihood(likelihood)
    found, root = metrics.scores(p, labels, family), len(mean[0]) ** 0.5
    assert found == pytest.approx(
        {
            "accuracy": 0.75,
            "auc": 2.5 / 4,  # of the four pairs, two are in order and one is a tie
            "nll": -math.log(0.9 * 0.1 * 0.75 * 0.6) / 4,
            "brier": 2 * (0.1**2 + 0.9**2 + 0.25**2 + 0.4**2) / 4,
            "ece": (2 * 0.4 + 0.25 + 0.4) / 4,
            "aurc": (1 / 4) / 4,  # the one mistake is the most doubted
            "entropy": np.mean([-q * math.log(q) - (1 - q) * math.log(1 - q) for q in ones]),
            "mutual_information": np.mean(
                [s**2 / (2 * q * (1 - q)) for q, s in zip(ones, spread, strict=True)]
            ),
            "score_right": 0.02 * root,
            "score_wrong": 0.04 * root,
        },
        rel=1e-5,
    )
    coverage, risk = metrics.curves(p, labels, family)["risk_coverage"]
    assert (coverage.tolist(), risk.tolist()) == ([0.25, 0.5, 0.75, 1], [0, 0, 0, 0.25])


def test_second_order_information_is_near_an_ensembles_own():
    networks, x = [mlp() for _ in range(8)], torch.randn(50, 4)
    p = sh.Ensemble.wrap(networks, likelihood="categorical").predict(x)
    family = make_likelihood("categorical")
    bare, labels = sh.Prediction(**vars(p) | {"information": None}), torch.zeros(50)
    found = metrics.scores(bare, labels, family)["mutual_information"]
    assert found == pytest.approx(p.information.mean().item(), rel=0.05)


def test_regression_scores_by_hand():
    p, y = prediction([[1.0], [2.0]], 0.3, 0.4), torch.tensor([1.25, 4.0])

    def crps(mean, target):
        below = quad(lambda t: norm.cdf(t, mean, 0.5) ** 2, -20, target)[0]
        return below + quad(lambda t: norm.sf(t, mean, 0.5) ** 2, target, 20)[0]

    assert metrics.scores(p, y, make_likelihood("heteroscedastic")) == pytest.approx(
        {
            "rmse": math.sqrt((0.25**2 + 4) / 2),
            "nll": math.log(0.5 * math.sqrt(2 * math.pi)) + (0.25 + 16) / 4,
            "crps": (crps(1, 1.25) + crps(2, 4)) / 2,
            "coverage": 0.5,
            "width": 1.959964,
        }
    )


def test_calibrated_predictions_lie_on_the_diagonal():
    noise, ones = torch.randn(40_000), torch.rand(40_000, 1)
    normal = prediction([[0.0]] * 40_000, 0.6, 0.8)
    stated, seen = metrics.curves(normal, noise, make_likelihood("gaussian"))["calibration"]
    assert seen == pytest.approx(stated, abs=0.01)
    p = prediction(ones.tolist(), 0.0)
    stated, seen = metrics.curves(p, ones.bernoulli(), make_likelihood("bernoulli"))["reliability"]
    assert seen == pytest.approx(stated, abs=0.025)


def test_detection_of_two_normal_distributions():
    found = metrics.detection(torch.randn(40_000), 2 + torch.randn(30_000))
    expected = {"auroc": norm.cdf(2 / 2**0.5), "fpr95": norm.cdf(norm.ppf(0.95) - 2)}
    assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("count", [1, 20, 333])
def test_tied_scores_are_treated_as_scikit_learn_treats_them(count):
    familiar, unfamiliar = torch.randint(30, (count,)) / 30, torch.randint(10, 40, (50,)) / 40
    known, doubts = np.arange(count + 50) < count, torch.cat([familiar, unfamiliar]).double()
    false, true, _ = roc_curve(known, -doubts, drop_intermediate=False)
    expected = {"auroc": roc_auc_score(known, -doubts), "fpr95": false[true >= 0.95][0]}
    assert metrics.detection(familiar, unfamiliar) == pytest.approx(expected)

    p = prediction((0.51 + doubts[:, None] * 0.49).tolist(), 0.0)
    found = metrics.curves(p, torch.tensor(known), make_likelihood("bernoulli"))["reliability"]
    curve = calibration_curve(known, p.mean[:, 0], n_bins=10, strategy="quantile")
    np.testing.assert_allclose(found, curve[::-1])


def test_mc_dropout_has_the_variance_of_its_masks():
    _, x, y = problem("gaussian", 400)
    fit = sh.Ensemble.fit(
        with_dropout(lambda: mlp(2)), (x, y), likelihood="gaussian", members=1, steps=5
    )
    network, p = fit.networks[0], MonteCarloDropout(fit).predict(x)
    exact = network[:2](x).square() @ network[2].weight.square().T * RATE / (1 - RATE)
    assert p.epistemic_std.square().mean().item() == pytest.approx(
        0.95 * exact.mean().item(), rel=0.1
    )
    assert torch.equal(network(x), network(x))


def test_shifts():
    images = torch.rand(3, 1, 6, 6)
    found = {(kind, size): inputs for kind, size, inputs in shifted(images)}
    assert torch.equal(found["noise", 0], images)
    assert (found["noise", 2] - images).std().item() == pytest.approx(
        2 * images.std().item(), rel=0.15
    )
    torch.testing.assert_close(found["rotation", 90], images.rot90(1, (2, 3)))
    assert resembling(images, (3, 8, 9)).shape == (3, 3, 8, 9)
