"""The paper's Figures 2, 3 and 4, and the eigenvalue spectrum."""

import math
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from sigmahat.evaluate.comparison import compare
from sigmahat.report import views
from sigmahat.report.style import GUIDE, PALETTE, Sheet, line_of, use_log_scale
from sigmahat.report.summary import Summary
from sigmahat.report.tables import at_largest
from sigmahat.report.terms import term, written

_PAPER: dict[str, Any] = {"color": "black", "linewidth": 1.3}
_AXES = {"rank": "Eigenpairs K", "replicates": "Networks B"}
_MOST_POINTS, _MOST_MARKERS = 20_000, 15


def scatter(summary: Summary) -> Sheet:
    """Figure 2: a panel per method, with the points of its first repetition."""
    scores, scale = views.by_method(summary), views.target_scale(summary)
    methods = [name for name in scores.index if f"std/{name}" in summary.arrays]
    reference = summary.arrays["std/reference"] * (scale or 1.0)
    shown = slice(None, None, math.ceil(reference.size / _MOST_POINTS))
    sheet, units = Sheet(len(methods)), "" if scale else ", standardised"
    for axes, method in zip(sheet.panels, methods, strict=True):
        std, line = summary.arrays[f"std/{method}"] * (scale or 1.0), line_of(summary, method)
        points: dict[str, Any] = {"color": line["color"], "markersize": 2.5, "markeredgewidth": 0}
        axes.plot(std[shown].ravel(), reference[shown].ravel(), "o", alpha=0.35, **points)
        fit, ends = compare(reference, std), np.array([0, std.max()])
        axes.plot(ends, fit.intercept + fit.slope * ends, "k", linewidth=1.2, label="best fit")
        axes.axline((0, 0), slope=1, label="equal error bars", **GUIDE)
        r2, size = (written(name, scores.loc[method, name]) for name in ("r2", "size"))
        axes.set(title=f"{line['label']}\nR² = {r2}, size = {size}", xlim=(0, None), ylim=(0, None))
        axes.set(xlabel=f"Its σ{units}", ylabel="The bootstrap's σ")
    return sheet


def by_rank(summary: Summary) -> Sheet:
    """Figure 3, of the methods that were tried at several K, if any were."""
    rows = at_largest(views.regression(summary), "replicates")
    rows = rows.drop_duplicates(["method", "bootstrap", "rank", "repetition"], keep="last")
    varied = rows.groupby("method")["rank"].transform("nunique") > 1
    rows = rows[varied] if varied.any() else rows
    sheet = _agreement_along("rank", rows, summary, spare_panels=1)
    axes = sheet.panels[-1]  # ε is the same against either bootstrap
    for method, own in rows.groupby("method", sort=False):
        _mean_and_range(axes, own.groupby("rank").max_error, line_of(summary, method))
    axes.set(xlabel=_AXES["rank"], ylabel=term("max_error").label)
    if (rows.max_error > 0).any():
        use_log_scale(axes)
    return sheet


def by_replicates(summary: Summary) -> Sheet:
    """Figure 4."""
    return _agreement_along("replicates", at_largest(views.regression(summary), "rank"), summary)


def spectrum(summary: Summary) -> Sheet:
    sheet, l2 = Sheet(1), summary.tables["penalty"].l2.mean()
    (axes,), matrices = sheet.panels, summary.tables["spectrum"].groupby("matrix", sort=False)
    for place, (matrix, own) in enumerate(matrices):
        # One matrix often lies on another, which shows through its dashes.
        line = {"color": PALETTE[2 + place], "linestyle": ("-", "--", "-.")[place % 3]}
        _mean_and_range(
            axes, own.groupby("number").eigenvalue, line | {"label": term(matrix).label}
        )
    axes.axhline(l2, label=f"λ = {l2:.3g}", **GUIDE)
    axes.set(xlabel="Eigenvalue number", ylabel="Eigenvalue, λ included")
    use_log_scale(axes)
    return sheet


def _agreement_along(x: str, rows: pd.DataFrame, summary: Summary, spare_panels: int = 0) -> Sheet:
    """R² and slope against each kind of bootstrap."""
    kinds, paper = list(rows.bootstrap.unique()), views.paper_of(summary)
    sheet = Sheet(2 * len(kinds) + spare_panels, height=2)
    for axes, (quantity, kind) in zip(sheet.panels, product(("r2", "slope"), kinds), strict=False):
        against = rows[rows.bootstrap == kind]
        for method, own in against.groupby("method", sort=False):
            values = own.groupby(x)[quantity]
            mean, reach = values.mean(), 2 * values.std()
            _band(axes, mean, mean - reach, mean + reach, line_of(summary, method))
        if quantity == "r2":
            ceiling = against.groupby(x).r2_ceiling.mean()
            axes.plot(ceiling, label="ceiling of R²", color="0.75", linewidth=4, zorder=1)
        else:
            axes.axhline(1, label="slope of 1", **GUIDE)
        if paper:
            stable = paper.stable_rank if x == "rank" else paper.stable_replicates
            axes.axvline(stable, label="paper: stable from here", linestyle=":", **_PAPER)
        title = summary.facts["populations"][kind]
        axes.set(title=title, xlabel=_AXES[x], ylabel=term(quantity).label)
    if paper:
        sheet.panels[0].axhline(paper.r2, label="paper's R²", linestyle="-.", **_PAPER)
    return sheet


def _mean_and_range(axes: Axes, values: Any, line: dict[str, Any]) -> None:
    """For a log axis, on which a band of ± 2 sd would run below zero."""
    _band(axes, values.mean(), values.min(), values.max(), line)


def _band(
    axes: Axes, mean: pd.Series, low: pd.Series, high: pd.Series, line: dict[str, Any]
) -> None:
    x = mean.index.to_numpy()
    axes.plot(x, mean.to_numpy(), marker="." if len(x) <= _MOST_MARKERS else "", **line)
    axes.fill_between(x, low.to_numpy(), high.to_numpy(), color=line["color"], alpha=0.15, lw=0)
