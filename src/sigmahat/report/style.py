"""What all figures share: colours, guide lines, panels and the legend."""

import math
from typing import Any

import seaborn as sns
from matplotlib.figure import Figure

from sigmahat.delta.estimators import ESTIMATORS
from sigmahat.report.labels import LABELS

GUIDE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 1}

_PALETTE = sns.color_palette("colorblind")
_OTHERS = {
    "hybrid": "#222222",
    "network": _PALETTE[7],
    "mc_dropout": _PALETTE[5],
    "ensemble": _PALETTE[9],
    "ensemble_fgsm": _PALETTE[6],
    "ensemble_tuned": "#3b2f9e",
    "bootstrap": "#a0142c",
    "paper": "#9aa32a",
    "paper_fgsm": "#55600f",
}
COLOURS = {LABELS[name]: colour for name, colour in _OTHERS.items()} | {
    LABELS[prefix + name]: colour
    for name, colour in zip(ESTIMATORS, (*_PALETTE[:5], "#00565e"), strict=True)
    for prefix in ("", "delta_")
}
"""By label."""


def use_style() -> None:

    sns.set_theme(style="whitegrid", rc={"grid.color": "0.92"})


def panels(count: int, columns: int = 3) -> Figure:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    size = (6.4, 4.6) if count == 1 else (max(10, 3.9 * columns), 3.5 * rows + 0.6)
    figure = Figure(size, layout="constrained")
    for place in range(count):
        figure.add_subplot(rows, columns, place + 1)
    return figure


def shared_legend(figure: Figure) -> None:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if legend := axes.get_legend():
            legend.remove()
    columns = int(figure.get_figwidth() / 2)
    placing: dict[str, Any] = {"loc": "outside lower center", "ncols": columns, "frameon": False}
    if entries:
        figure.legend(entries.values(), entries, **placing)
