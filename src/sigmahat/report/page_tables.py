"""The tables as the page shows them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from sigmahat.report.labels import LABELS
from sigmahat.report.paper import Paper
from sigmahat.report.tables import PHASES

Table = list[dict[str, Any]]
"""Rows of `cells`, each marked as the paper's or not; the first holds the headings."""
_IN_OWN_UNITS = (
    "rmse",
    "crps",
    "width",
    "conformal_size",
    "mutual_information",
    "score_right",
    "score_wrong",
)


def _row(*cells: Any, published: bool = False) -> dict[str, Any]:
    return {"cells": cells, "published": published}


def _with_spread(mean: float, two_sd: float, digits: int = 3) -> str:
    return _number(mean, f"{{:z.{digits}f}}") + (
        "" if math.isnan(two_sd) else f" ± {two_sd:.{digits}f}"
    )


def _number(value: Any, pattern: str = "{:.3f}") -> str:
    return "–" if pd.isna(value) else pattern.format(value)


def metrics_table(methods: pd.DataFrame, columns: Sequence[str]) -> Table:
    """Of those columns that the study has, which may be none."""
    shown = methods[[column for column in columns if column in methods]].dropna(how="all")
    if shown.empty:
        return []

    def cell(column: str, value: float) -> str:
        if column == "total_s":
            return _duration(value)
        small = column in _IN_OWN_UNITS and value < 1000
        return _number(
            value,
            "{:,.0f}"
            if column == "networks" or abs(value) >= 1000
            else "{:#.3g}"
            if small
            else "{:z.3f}",
        )

    rows = (_row(LABELS[name], *map(cell, shown, values)) for name, values in shown.iterrows())
    return [_row("Method", *(LABELS[column] for column in shown)), *rows]


def benchmark_table(scores: pd.DataFrame) -> Table:
    """One metric: a row for each method, and a column for each data set."""
    sets = scores.groupby("data", sort=False)
    table = [_row("Method", *sets.groups)]
    digits = {
        data: -math.floor(math.log10(rows.standard_error.median() or 0.01)) for data, rows in sets
    }
    for method, rows in scores.groupby("method", sort=False):
        cells = (
            _with_spread(r.value, r.standard_error, max(0, digits[r.data]))
            for r in rows.itertuples()
        )
        table.append(_row(LABELS[method], *cells))
    if "paper" in scores and scores.paper.notna().any():
        published = (_number(value, "{:.2f}") for value in sets.paper.first())
        table.append(_row("published", *published, published=True))
    return table


def truth_table(truth: pd.DataFrame) -> Table:
    rows = (
        _row(LABELS[method], data, *map(_number, values)) for data, method, *values in truth.values
    )
    return [_row("Method", "Data", *(LABELS[column] for column in truth.columns[2:])), *rows]


def training_table(summary: pd.DataFrame, paper: Paper | None) -> Table:
    table = [_row("Networks", "Count", *(LABELS[name] for name in summary.quantity.unique()))]
    for population, rows in summary.groupby("population", sort=False):
        ours = map(_with_spread, rows["mean"], rows.two_sd)
        table.append(_row(LABELS[population], rows.networks.iloc[0], *ours))
        if paper:
            theirs = map(_with_spread, rows.paper_mean, rows.paper_two_sd)
            table.append(
                _row("paper", 16 if population == "delta" else 100, *theirs, published=True)
            )
    return table


def regression_table(summary: pd.DataFrame, paper: Paper | None) -> Table:
    digits = {"r2": 3, "r2_ceiling": 3, "slope": 3, "intercept": 4, "max_error": 5}
    table = [_row("Estimator", "Bootstrap", *(LABELS[name] for name in digits))]
    for (estimator, bootstrap), rows in summary.groupby(["estimator", "bootstrap"], sort=False):
        shown = rows.set_index("quantity").loc[list(digits)]
        spreads = shown.two_sd.mask(shown.index == "r2_ceiling")
        ours = map(_with_spread, shown["mean"], spreads, digits.values())
        table.append(_row(LABELS[estimator], bootstrap.upper(), *ours))
        if paper and rows.paper.notna().any():
            table.append(
                _row("paper", "DRWI", f"{paper.r2:.2f}", "", paper.slope, 0, 0, published=True)
            )
    return table


def timing_table(timing: pd.DataFrame, paper: Paper | None) -> Table:
    headings = ("Initial phase", "Predict, training set", "Predict, test set", "Total")
    table, columns = [_row("Method", *headings, "Speed-up", "Device")], (*PHASES, "total_s")
    for row in timing.to_dict("records"):
        ours = (_duration(row[column]) for column in columns)
        table.append(_row(_method(row), *ours, _number(row["speed_up"], "{:.1f}×"), row["device"]))
        if paper and row["method"] in paper.seconds:
            delta = row["method"] != "bootstrap"
            size = f"K = {paper.stable_rank}" if delta else f"B = {paper.stable_replicates}"
            theirs = [_duration(row[f"paper_{column}"]) for column in columns]
            cells = (f"paper, {size}", *theirs, f"{row['paper_speed_up']:.1f}×", paper.device)
            table.append(_row(*cells, published=True))
    return table


def _method(row: Mapping[str, Any]) -> str:
    if row["method"] == "bootstrap":
        return f"Bootstrap, B = {row['replicates']:.0f}"
    if not row["method"].startswith("delta_"):
        return LABELS[row["method"]]
    _, estimator, *training = row["method"].split("_")
    return f"{LABELS[estimator]}, " + ("with training" if training else f"K = {row['rank']:.0f}")


def _duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 10 else 0}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"
    )
