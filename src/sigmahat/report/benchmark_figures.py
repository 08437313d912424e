"""Figures of a benchmark."""

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from sigmahat.report.labels import LABELS
from sigmahat.report.style import COLOURS, GUIDE, panels, shared_legend


def scores(quality: pd.DataFrame) -> Figure:
    """Each method's NLL with its standard error, a panel per data set."""
    sets = quality[quality.metric == "nll"].groupby("data", sort=False)
    figure = panels(len(sets), 4)
    for axes, (data, rows) in zip(figure.axes, sets, strict=True):
        for place, row in enumerate(rows.itertuples()):
            label = LABELS[row.method]
            axes.errorbar(
                place, row.value, row.standard_error, fmt="o", color=COLOURS[label], label=label
            )
        if "paper" in rows and rows.paper.notna().any():
            axes.axhline(rows.paper.iloc[0], label="Published", **GUIDE)
        axes.set_title(str(data), parse_math=False)
        axes.set(xticks=[], xlim=(-0.6, len(rows) - 0.4), ylabel="NLL")
    shared_legend(figure)
    return figure


def truth(table: pd.DataFrame) -> Figure:
    ideals = {"size": 1, "r2": 1, "coverage_of_mean": 0.95, "coverage_of_truth": 0.95}
    figure, named = panels(len(ideals), 2), table.assign(method=table.method.map(LABELS))
    for axes, (column, ideal) in zip(figure.axes, ideals.items(), strict=True):
        sns.barplot(named, x="data", y=column, hue="method", palette=COLOURS, saturation=1, ax=axes)
        axes.axhline(ideal, label="ideal", **GUIDE)
        axes.set(xlabel=None, ylabel=LABELS[column])
    shared_legend(figure)
    return figure
