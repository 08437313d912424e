"""What a study found, in plain words computed from its tables."""

import math
from dataclasses import dataclass

import pandas as pd

from sigmahat.report.labels import LABELS
from sigmahat.report.paper import Paper
from sigmahat.report.tables import at_largest

SETTLED_R2, SETTLED_SLOPE = 0.01, 0.05
RIGHT_SIZE = (0.85, 1.15)  # slopes


@dataclass(frozen=True)
class Finding:
    headline: str
    details: list[str]


def find(regression: pd.DataFrame, timing: pd.DataFrame, paper: Paper | None) -> Finding:
    """About the first estimator, against the DRWI bootstrap."""
    drwi, estimator = regression[regression.bootstrap == "drwi"], regression.estimator.iloc[0]
    final = at_largest(drwi, "replicates", "rank")
    means = final.groupby("estimator", sort=False)[["r2", "slope"]].mean()
    r2, slope = means.loc[estimator]
    if math.isnan(r2):
        reason = "One method's error bars never vary. Check the training table."
        return Finding("The two methods could not be compared.", [reason])
    agreement = "agree closely" if r2 >= 0.85 else "partly agree" if r2 >= 0.5 else "disagree"
    headline = (
        f"The Delta method and the bootstrap {agreement if slope > 0 else 'disagree'} on which "
        f"predictions are uncertain. {_size(slope)}"
    )
    if len(means) > 1:
        headline = f"{headline[:-1]} with the {LABELS[estimator]} estimator."
    rows, networks = drwi[drwi.estimator == estimator], final.repetition.nunique()
    shape = (
        f"From one network, the {LABELS[estimator]} estimator explains {r2:.0%} of the variation "
        f"in the error bars of {final.replicates.max()} retrained networks (R² = {r2:.2f}, slope "
        f"{slope:.2f}{f', averaged over {networks} repetitions' if networks > 1 else ''})."
    )
    if paper:
        shape += f" The paper found R² = {paper.r2:.2f} for OPG, and a slope {paper.slope}."
    if (ceiling := final.r2_ceiling.mean()) > 0:
        shape += f" The bootstrap's own noise caps R² at about {ceiling:.2f}."
    details = [shape, *_best_estimators(means), _cost(timing, estimator), _settling(rows)]
    return Finding(headline, details)


def _size(slope: float) -> str:
    if slope <= 0:
        return "Their sizes can't be compared."
    if RIGHT_SIZE[0] <= slope <= RIGHT_SIZE[1]:
        return "Their error bars are about the same size."
    if slope < 1:
        return f"The Delta method's error bars are {1 / slope:.1f} times as wide."
    return f"The bootstrap's error bars are {slope:.1f} times as wide."


def _best_estimators(means: pd.DataFrame) -> list[str]:
    usable = means[means.slope > 0]
    if len(usable) < 2:
        return []
    shape, size = usable.r2.idxmax(), usable.slope.map(math.log).abs().idxmin()
    second = "and" if shape == size else f"and {LABELS[size]}"
    return [
        f"Of the {len(means)} estimators, {LABELS[shape]} comes closest to the bootstrap in shape "
        f"(R² = {usable.r2[shape]:.2f}) {second} in size (slope {usable.slope[size]:.2f})."
    ]


def _cost(timing: pd.DataFrame, estimator: str) -> str:
    speed_up = timing.set_index("method").speed_up

    def pace(method: str) -> str:
        ratio = speed_up[f"delta_{method}"]
        return f"{ratio:.1f} times as fast" if ratio >= 1 else f"{1 / ratio:.1f} times as slow"

    return (
        f"Given a trained network, {LABELS[estimator]} was {pace(estimator)} as a bootstrap of "
        f"{timing.replicates.iloc[0]:.0f}; counting that network's training, "
        f"{pace(f'{estimator}_with_training')}."
    )


def _settling(rows: pd.DataFrame) -> str:
    def settles(column: str, fixed: str, letter: str) -> str:
        curve = at_largest(rows, fixed).groupby(column)[["r2", "slope"]].mean()
        last = curve.iloc[-1]
        near = (curve.r2 - last.r2).abs().le(SETTLED_R2)
        near &= (curve.slope / last.slope - 1).abs().le(SETTLED_SLOPE)
        start = curve.index[near[::-1].cummin()[::-1]].min()
        if start < curve.index[-1]:
            return f"change little from {letter} = {start} on"
        return f"are not shown to have settled by {letter} = {start}"

    return (
        f"R² and slope {settles('rank', 'replicates', 'K')} (eigenpairs), and "
        f"{settles('replicates', 'rank', 'B')} (replicates)."
    )
