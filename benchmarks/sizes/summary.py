"""The table and the figure of size by study."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from sigmahat.report.style import GUIDE, PALETTE, use_style

_SHOWN = {
    "laplace": ("GGN, or OPG if that is slow", "0.6", "x"),
    "hybrid": ("Hybrid, five networks", "#d55e00", "D"),
    "refit": ("Refit, one network", PALETTE[2], "o"),
}


def summary(results):
    """A row for each half and method."""
    baseline = results[results.method == "laplace"].set_index("study")

    def line(rows):
        paired = rows[rows.study.isin(baseline.index)].set_index("study")
        cost = paired.seconds / baseline.seconds[paired.index]
        return pd.Series(
            {
                "studies": len(rows),
                "typically_off_by": np.exp(np.sqrt(np.mean(np.log(rows["size"]) ** 2))),
                "least_size": rows["size"].min(),
                "most_size": rows["size"].max(),
                "r2": (paired if len(paired) else rows).r2.mean(),
                "coverage": rows.coverage.mean(),
                "least_coverage": rows.coverage.min(),
                "median_cost": cost.median(),
                "most_cost": cost.max(),
            }
        )

    return results.groupby(["half", "method"], sort=False).apply(line)


def figure(results):
    use_style()
    halves = results.groupby("half", sort=False)
    page = Figure((11, 7), layout="constrained")
    for axes, (half, rows) in zip(
        page.subplots(1, len(halves), squeeze=False)[0], halves, strict=True
    ):
        sizes = rows.pivot(index="study", columns="method", values="size").loc[rows.study.unique()]
        axes.axvspan(1 / 1.5, 1.5, color="0.93", zorder=0)
        axes.axvline(1, **GUIDE)
        for method, (label, colour, marker) in _SHOWN.items():
            if method in sizes:
                axes.plot(
                    sizes[method].fillna(np.inf), sizes.index, marker, color=colour, label=label
                )
        axes.set(xscale="log", xlim=(0.45, 20), ylim=(len(sizes) - 0.5, -0.5))
        axes.set(title=f"The {half} half", xlabel="Size of σ over the bootstrap's")
        axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
        axes.xaxis.set_minor_locator(NullLocator())
    page.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return page
