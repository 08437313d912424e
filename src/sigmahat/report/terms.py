"""What each quantity is called, what it means, and how its values are written."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd


def _three_decimals(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.3f}"


def _three_figures(value: float) -> str:
    """For those in the data's units, which may be of any size."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def _duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.{2 if seconds < 0.995 else 1 if seconds < 9.95 else 0}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"
    )


_two_decimals, _count = "{:z.2f}".format, "{:,.0f}".format


class Term(NamedTuple):
    label: str
    meaning: str
    """The rest of a sentence that starts with the label."""
    write: Callable[[float], str] = _three_decimals


def written(name: str, value: float) -> str:
    """In sentences, tables and figures alike, so that they agree to the last digit."""
    return "–" if pd.isna(value) else TERMS[name].write(value)


def term(name: str) -> Term:
    """A method may bring a quantity of its own, which then goes by its name."""
    return TERMS.get(name) or Term(name.replace("_", " ").capitalize(), "")


_AGREEMENT = {
    "r2": Term(
        "R²",
        "says how well the error bars agree with the reference on which predictions are "
        "uncertain, whatever their size. It is 1 at best and 0 at worst.",
        _two_decimals,
    ),
    "size": Term(
        "Size",
        "is the root mean square of the error bars, divided by that of the reference's. It is "
        "ideally 1, and 2 means twice as wide.",
        _two_decimals,
    ),
    "slope": Term(
        "Slope",
        "says how much the reference's error bar rises when the method's rises by 1, along the "
        "straight line that fits best. It is ideally 1.",
        _two_decimals,
    ),
    "r2_ceiling": Term(
        "Ceiling of R²",
        "is what even perfect error bars would reach, since the reference is itself noisy.",
        _two_decimals,
    ),
    "intercept": Term(
        "Intercept", "is the height of the line of best fit where the method's error bar is 0."
    ),
    "max_error": Term(
        "Largest error ε",
        "bounds how much any error bar could change if all the eigenpairs were used, and not K.",
    ),
    "coverage_of_mean": Term(
        "Covers the mean",
        "is the share of intervals of ± 1.96 σ that hold the mean prediction over the samples. It "
        "is ideally 0.95.",
    ),
    "coverage_of_truth": Term(
        "Covers the truth",
        "is the share of those intervals that hold the true value. It is lower where the network "
        "is biased, which no method here can see.",
    ),
}
_PREDICTIONS = {
    "accuracy": Term("Accuracy", "is the share of answers that are right."),
    "auc": Term(
        "AUC",
        "is the chance that a row of a class gets a higher probability for it than another row "
        "does, as a mean over the classes. It is ideally 1, and guessing gives 0.5.",
    ),
    "error": Term("Error rate", "is the share of answers that are wrong."),
    "rmse": Term(
        "RMSE",
        "is the root mean square error: the typical miss, in the target's units. Lower is better.",
        _three_figures,
    ),
    "nll": Term(
        "NLL",
        "is the negative log-likelihood, which says how surprised the method is by the true "
        "answers. It punishes both misses and misplaced confidence. Lower is better.",
    ),
    "brier": Term("Brier score", "is the squared error of the probabilities. Lower is better."),
    "crps": Term(
        "CRPS",
        "is the continuous ranked probability score: the distance from the predicted distribution "
        "to the true value, in the target's units. Lower is better.",
        _three_figures,
    ),
    "ece": Term(
        "ECE",
        "is the expected calibration error: the mean gap between how sure the method is and how "
        "often it is right. It is ideally 0.",
    ),
    "coverage": Term(
        "95% coverage", "is the share of true values inside the 95% intervals. It is ideally 0.95."
    ),
    "width": Term("95% width", "is the mean width of the 95% intervals.", _three_figures),
    "aurc": Term(
        "AURC",
        "is the area under the risk–coverage curve: the mean error rate as the most doubted "
        "inputs are set aside one by one. Lower is better.",
    ),
    "entropy": Term(
        "Entropy", "says how evenly the probability is spread over the classes. 0 is certainty."
    ),
    "mutual_information": Term(
        "Mutual information",
        "is the part of the entropy that comes from doubt about the network's weights.",
        _three_figures,
    ),
    "score_right": Term(
        "Score when right", "is the mean uncertainty score of the right answers.", _three_figures
    ),
    "score_wrong": Term(
        "Score when wrong",
        "is the mean uncertainty score of the wrong answers, which should be the higher.",
        _three_figures,
    ),
}
_CALIBRATION = {
    "temperature": Term(
        "Temperature",
        "is what calibration divides the logits by. Above 1, the method was too sure.",
    ),
    "variance_scale": Term(
        "Variance scale",
        "is what calibration multiplies the variance by. Above 1, the method was too sure.",
    ),
    "calibrated_nll": Term("Calibrated NLL", "is the NLL after calibration on held-out rows."),
    "calibrated_ece": Term("Calibrated ECE", "is the ECE after calibration."),
    "calibrated_coverage": Term(
        "Calibrated 95% coverage", "is the 95% coverage after calibration."
    ),
    "conformal_coverage": Term(
        "Conformal coverage", "is the share of conformal predictions that hold the true answer."
    ),
    "conformal_size": Term(
        "Conformal width",
        "is the mean width of a conformal interval, or the mean number of classes in a set.",
        _three_figures,
    ),
}
_DETECTION = {
    "auroc": Term(
        "AUROC by score",
        "is the area under the ROC curve: the chance that an unfamiliar input gets wider error "
        "bars than a familiar one. It is ideally 1, and guessing gives 0.5.",
    ),
    "fpr95": Term(
        "FPR by score",
        "is the false positive rate: the share of unfamiliar inputs that are let through when 95% "
        "of the familiar ones are. It is ideally 0.",
    ),
    "total_auroc": Term(
        "AUROC by total doubt",
        "is the AUROC, going by a classifier's entropy, or else by the error bar and noise "
        "together.",
    ),
    "total_fpr95": Term("FPR by total doubt", "is the FPR, going by the same."),
}
_COST = {
    "networks": Term("Networks", "is the number of networks that were trained for it.", _count),
    "total_s": Term(
        "Time", "is the time to train, fit, and predict for the training and test sets.", _duration
    ),
    "initial_s": Term(
        "Initial phase",
        "is the time until the method can predict: training its networks, and fitting it to them.",
        _duration,
    ),
    "predict_train_s": Term(
        "Predict, training set",
        "is the time to predict for the training set. Above 10,000 rows it is scaled up from "
        "those.",
        _duration,
    ),
    "predict_test_s": Term(
        "Predict, test set", "is the time to predict for the test set.", _duration
    ),
    "speed_up": Term("Speed-up", "is the bootstrap's time divided by this one.", "{:.1f}×".format),
}
_TRAINING = {
    "train_accuracy": Term(
        "Training accuracy", "is the share of training rows that it gets right."
    ),
    "test_accuracy": Term("Test accuracy", "is the share of test rows that it gets right."),
    "train_rmse": Term("Training RMSE", "is the RMSE on the training rows."),
    "test_rmse": Term("Test RMSE", "is the RMSE on the test rows."),
    "cost": Term(
        "Cost",
        "is what training minimises: the loss on the network's own rows, plus the L2 penalty.",
    ),
    "gradient_norm": Term(
        "Gradient norm",
        "is the length of the cost's gradient at the end. The Delta method assumes that it is "
        "near 0.",
    ),
}
_CURVATURE = {
    "hessian": Term("Hessian", "is the matrix of the second derivatives of the loss."),
    "ggn": Term(
        "GGN",
        "is the generalised Gauss–Newton matrix: the Hessian that the loss would have if the "
        "network's outputs were linear in its weights.",
    ),
    "opg": Term("OPG", "is the mean outer product of the gradients of single examples."),
}
TERMS = _AGREEMENT | _PREDICTIONS | _CALIBRATION | _DETECTION | _COST | _TRAINING | _CURVATURE
