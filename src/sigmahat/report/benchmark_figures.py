"""Figures of a benchmark."""

from itertools import product

import pandas as pd
from matplotlib.axes import Axes

from sigmahat.report import views
from sigmahat.report.style import GUIDE, Sheet, line_of
from sigmahat.report.summary import Summary
from sigmahat.report.terms import term

_IDEALS = {"size": 1, "r2": 1, "coverage_of_mean": 0.95, "coverage_of_truth": 0.95}
_LONGEST_TITLE = 40


def scores(summary: Summary) -> Sheet:
    """Each method's NLL with its standard error, a panel per data set."""
    nll = summary.tables["quality"].query("metric == 'nll'")
    sets, methods = nll.groupby("data", sort=False), list(nll.method.unique())
    sheet = _sheet(summary, len(sets), methods)
    for axes, (data, rows) in zip(sheet.panels, sets, strict=True):
        _dots(axes, summary, methods, rows, "value")
        if "paper" in rows and rows.paper.notna().any():
            axes.axvline(rows.paper.iloc[0], label="published", **GUIDE)
        axes.set(title=str(data)[-_LONGEST_TITLE:], xlabel=term("nll").label)
    return sheet


def truth(summary: Summary) -> Sheet:
    table = summary.tables["truth"]
    sets, methods = table.groupby("data", sort=False), list(table.method.unique())
    sheet = _sheet(summary, len(sets) * len(_IDEALS), methods)
    for axes, ((data, rows), column) in zip(sheet.panels, product(sets, _IDEALS), strict=True):
        _dots(axes, summary, methods, rows, column)
        axes.axvline(_IDEALS[column], **GUIDE)
        axes.set(title=str(data)[-_LONGEST_TITLE:], xlabel=term(column).label)
    return sheet


def _sheet(summary: Summary, count: int, methods: list[str]) -> Sheet:
    sheet = Sheet(count, height=0.22 * len(methods) + 0.2)
    sheet.name_rows([views.label(summary, method) for method in methods])
    for axes in sheet.panels:
        axes.locator_params("x", nbins=3)
        axes.margins(x=0.1)
    return sheet


def _dots(axes: Axes, summary: Summary, methods: list[str], rows: pd.DataFrame, x: str) -> None:
    for row in rows.to_dict("records"):
        place, colour = methods.index(row["method"]), line_of(summary, row["method"])["color"]
        axes.errorbar(row[x], place, xerr=row.get("standard_error"), fmt="o", color=colour)
