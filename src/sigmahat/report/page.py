"""The report as one HTML file that needs nothing else."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from sigmahat.report.finding import SETTLED_R2, SETTLED_SLOPE, find
from sigmahat.report.labels import LABELS
from sigmahat.report.paper import Paper
from sigmahat.report.tables import FIT_QUANTITIES, PHASES

Table = list[dict[str, Any]]
"""Rows of `cells`, each marked as the paper's or not; the first holds the headings."""


def render(
    settings: Mapping[str, Any],
    sizes: Mapping[str, int],
    tables: Mapping[str, pd.DataFrame],
    figures: Mapping[str, bytes],
    paper: Paper | None,
) -> str:
    loader = PackageLoader("sigmahat.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html").render(
        study=settings,
        settings=yaml.safe_dump(dict(settings), sort_keys=False, default_flow_style=None),
        sizes=sizes,
        paper=paper,
        finding=find(tables["regression"], tables["timing"], paper),
        settled={"r2": SETTLED_R2, "slope": SETTLED_SLOPE},
        figures={name: base64.b64encode(png).decode() for name, png in figures.items()},
        training=_training_table(tables["training_summary"], paper),
        regression=_regression_table(tables["regression_summary"], paper),
        timing=_timing_table(tables["timing"], paper),
    )


def _row(*cells: Any, published: bool = False) -> dict[str, Any]:
    return {"cells": cells, "published": published}


def _with_spread(mean: float, two_sd: float, digits: int = 3) -> str:
    return f"{mean:z.{digits}f}" + ("" if math.isnan(two_sd) else f" ± {two_sd:.{digits}f}")


def _training_table(summary: pd.DataFrame, paper: Paper | None) -> Table:
    table = [_row("Networks", "Count", *(LABELS[name] for name in summary.quantity.unique()))]
    for population in ("drwi", "srwi", "delta"):
        rows = summary[summary.population == population]
        ours = map(_with_spread, rows["mean"], rows.two_sd)
        table.append(_row(LABELS[population], rows.networks.iloc[0], *ours))
        if paper:
            theirs = map(_with_spread, rows.paper_mean, rows.paper_two_sd)
            table.append(
                _row("paper", 16 if population == "delta" else 100, *theirs, published=True)
            )
    return table


def _regression_table(summary: pd.DataFrame, paper: Paper | None) -> Table:
    table = [_row("Estimator", "Bootstrap", *(LABELS[name] for name in FIT_QUANTITIES))]
    for (estimator, bootstrap), rows in summary.groupby(["estimator", "bootstrap"], sort=False):
        ours = map(_with_spread, rows["mean"], rows.two_sd, (3, 3, 4, 5))
        table.append(_row(LABELS[estimator], bootstrap.upper(), *ours))
        if paper and rows.paper.notna().any():
            table.append(
                _row("paper", "DRWI", f"{paper.r2:.2f}", paper.slope, 0, 0, published=True)
            )
    return table


def _timing_table(timing: pd.DataFrame, paper: Paper | None) -> Table:
    headings = ("Initial phase", "Predict, training set", "Predict, test set", "Total")
    table, columns = [_row("Method", *headings, "Speed-up", "Device")], (*PHASES, "total_s")
    for row in timing.to_dict("records"):
        ours = (_duration(row[column]) for column in columns)
        table.append(_row(_method(row), *ours, f"{row['speed_up']:.1f}×", row["device"]))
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
    _, estimator, *training = row["method"].split("_")
    return f"{LABELS[estimator]}, " + ("with training" if training else f"K = {row['rank']:.0f}")


def _duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 10 else 0}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"
    )
