"""The summary tables, with the paper's figures beside ours where it has them."""

import math
from collections.abc import Sequence

import pandas as pd

from sigmahat.report.paper import STATISTICS, UCI, Paper
from sigmahat.serving.formulas import defused

_FIT_QUANTITIES = ("r2", "slope", "intercept", "max_error", "r2_ceiling")
PHASES = ("initial_s", "predict_train_s", "predict_test_s")


def as_csv(frame: pd.DataFrame) -> str:
    if "data" in frame:  # names of files, which must still lead to them
        frame = frame.assign(data=defused(frame.data, "./"))
    if "column" in frame:  # a table's own names and labels
        frame = frame.assign(column=defused(frame.column), value=defused(frame.value))
    return frame.to_csv(index=False, float_format="%.7g")


def at_largest(regression: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Each estimator's rows with its largest `rank`, `replicates`, or both."""
    largest = regression.groupby("estimator")[list(columns)].transform("max")
    return regression[(regression[list(columns)] == largest).all(axis=1)]


def _summarise(frame: pd.DataFrame, by: list[str], quantities: tuple[str, ...]) -> pd.DataFrame:
    long = frame.melt(by, list(quantities), var_name="quantity")
    summary = long.groupby([*by, "quantity"], sort=False).value.agg(["size", "mean", "std"])
    summary["two_sd"] = 2 * summary.pop("std")
    return summary.rename(columns={"size": "networks"}).reset_index()


def summarise_training(training: pd.DataFrame, paper: Paper | None) -> pd.DataFrame:
    """The paper's Table 1."""
    measured = training.columns.drop(["population", "member", "train_s", "device"])
    summary = _summarise(training, ["population"], tuple(measured))
    if paper:
        summary[["paper_mean", "paper_two_sd"]] = [
            paper.training[row.population][STATISTICS.index(row.quantity)]
            if row.population in paper.training
            else (math.nan, math.nan)
            for row in summary.itertuples()
        ]
    return summary


def summarise_regression(regression: pd.DataFrame, paper: Paper | None) -> pd.DataFrame:
    """Over the repetitions, at the largest B and K."""
    by = ["estimator", "bootstrap", "replicates", "rank"]
    final = at_largest(regression, "replicates", "rank")
    summary = _summarise(final, by, _FIT_QUANTITIES)
    if paper:
        published = {"r2": paper.r2, "intercept": 0.0, "max_error": 0.0}
        same = (summary.estimator == "opg") & (summary.bootstrap == "drwi")
        summary["paper"] = summary.quantity.map(published).where(same)
    return summary


def complete_timing(timing: pd.DataFrame, paper: Paper | None) -> pd.DataFrame:
    """The paper's Table 2: add totals, and speed-ups over the bootstrap if there is one."""
    counts = ["networks", "replicates", "rank"]
    timing = timing.reindex(columns=["method", *counts, *PHASES, "device"])
    timing = timing.astype(dict.fromkeys(counts, "Int64"))
    timing["total_s"] = timing[list(PHASES)].sum(axis=1)
    timing["speed_up"] = timing.total_s[timing.method == "bootstrap"].max() / timing.total_s
    timing["device"] = timing.pop("device")
    if paper:
        published = pd.DataFrame(paper.seconds, index=PHASES).T
        published["total_s"] = published.sum(axis=1)
        published["speed_up"] = pd.Series({"bootstrap": 1.0, "delta_opg": paper.speed_up})
        timing = timing.join(published.add_prefix("paper_"), on="method")
    return timing


def mean_scores(scores: pd.DataFrame, methods: Sequence[str]) -> pd.DataFrame:
    """Over the repetitions."""
    means = scores.groupby(["method", "metric"], sort=False).value.mean().reset_index()
    return means.sort_values("method", key=lambda names: names.map(methods.index), kind="stable")


def summarise_trials(trials: pd.DataFrame) -> pd.DataFrame:
    """Means over a benchmark's repeats, with their standard errors."""
    groups = trials.groupby(["data", "method", "metric"], sort=False).value
    summary = groups.agg(value="mean", standard_error="sem").reset_index()
    published = [UCI.get(row.data, {}).get(row.metric) for row in summary.itertuples()]
    return summary.assign(paper=published) if any(published) else summary
