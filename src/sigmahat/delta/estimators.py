"""The estimators' names, apart from their mathematics so that a config is checked without torch."""

REFIT = "refit"
"""The default."""
ESTIMATORS = {
    "opg": ("opg",),
    "hessian": ("hessian",),
    "sandwich": ("hessian", "opg"),
    "ggn": ("ggn",),
    "jackknife": ("ggn", "scatter"),
    REFIT: ("ggn",),
}
"""The matrix that each inverts, then the one that it puts between two such inverses."""
EIGENPAIRS, KRONECKER = "eigenpairs", "kronecker"
"""The kinds of curvature."""


def matrices_of(estimator: str, uneven: bool) -> tuple[str, ...]:
    """For `uneven` rows, which have weights or groups, `opg` stands for the curvature alone."""
    return ("hessian", "scatter") if uneven and estimator == "sandwich" else ESTIMATORS[estimator]
