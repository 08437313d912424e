"""The paper's Figures 2, 3 and 4, and the eigenvalue spectrum."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sigmahat.core.storage import Array
from sigmahat.report.labels import LABELS
from sigmahat.report.paper import Paper
from sigmahat.report.style import COLOURS, GUIDE, panels, shared_legend
from sigmahat.report.tables import at_largest

_PAPER: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1.3}


def scatter(
    bootstrap: Array, stds: Mapping[str, Array], regression: pd.DataFrame, paper: Paper | None
) -> Figure:
    """Figure 2: the first repetition against the DRWI bootstrap, a panel per estimator."""
    fits = at_largest(regression, "replicates", "rank").query(
        "bootstrap == 'drwi' and repetition == 0"
    )
    figure = panels(len(stds), 4 if len(stds) > 6 else 3)
    for axes, fit in zip(figure.axes, fits.itertuples(), strict=True):
        label = LABELS[fit.estimator]
        x, y = stds[fit.estimator].ravel(), bootstrap.ravel()
        sns.scatterplot(x=x, y=y, ax=axes, color=COLOURS[label], s=7, alpha=0.35, linewidth=0)
        ends = np.array([0, x.max()])
        axes.plot(ends, fit.intercept + fit.slope * ends, color="black", linewidth=1.3, label="fit")
        axes.axline((0, 0), slope=1, label="equal size", **GUIDE)
        title = f"{label}: R² = {fit.r2:.2f}, slope = {fit.slope:.2f}"
        if paper and fit.estimator == "opg":
            title += f"\n(paper: R² = {paper.r2:.2f}, slope {paper.slope})"
        axes.set(
            title=title, xlim=(0, None), ylim=(0, None), xlabel=f"Estimated σ (K = {fit.rank})"
        )
        axes.locator_params("x", nbins=5)
        axes.set_ylabel(f"Bootstrap σ (B = {fit.replicates})")
    figure.axes[0].legend(loc="lower right")
    return figure


def by_rank(regression: pd.DataFrame, paper: Paper | None) -> Figure:
    """Figure 3."""
    rows = at_largest(regression, "replicates").query("estimator != 'hybrid'")
    title = f"B = {rows.replicates.max()}"
    return _curves(rows, "rank", ("r2", "slope", "max_error"), title, paper)


def by_replicates(regression: pd.DataFrame, paper: Paper | None) -> Figure:
    """Figure 4. The error ε does not depend on B."""
    rows = at_largest(regression, "rank")
    return _curves(rows, "replicates", ("r2", "slope"), f"K = {rows['rank'].max()}", paper)


def _curves(
    rows: pd.DataFrame, x: str, quantities: tuple[str, ...], fixed: str, paper: Paper | None
) -> Figure:
    figure = Figure((10, 0.9 + 2.3 * len(quantities)), layout="constrained")
    kinds = rows.bootstrap.unique()
    grid = figure.subplots(len(quantities), len(kinds), sharex=True, sharey="row", squeeze=False)
    for column, bootstrap in enumerate(kinds):
        grid[0, column].set_title(f"Against the {LABELS[bootstrap]}, {fixed}")
        for axes, quantity in zip(grid[:, column], quantities, strict=True):
            # ε spans decades, and on a log axis a band of ± 2 sd would run below zero.
            logarithmic = quantity == "max_error" and (rows.max_error > 0).all()
            band = ("pi", 100) if quantity == "max_error" else ("sd", 2)
            _lines(axes, rows[rows.bootstrap == bootstrap], x, quantity, "estimator", band, "o")
            axes.set(xlabel=LABELS[x], ylabel=LABELS[quantity])
            axes.set_yscale("log" if logarithmic else "linear")
            if quantity == "r2":
                ceiling = rows[rows.bootstrap == bootstrap].groupby(x).r2_ceiling.mean()
                axes.plot(ceiling, label="ceiling of R²", color="0.6", linewidth=3, zorder=1)
            if quantity == "slope":
                axes.axhline(1, label="equal size", **GUIDE)
            if paper:
                stable = paper.stable_rank if x == "rank" else paper.stable_replicates
                axes.axvline(stable, label="paper: stable from here", **_PAPER)
        if paper and bootstrap == "drwi":
            grid[0, column].axhline(paper.r2, label="paper's R²", **_PAPER | {"linestyle": "-."})
    shared_legend(figure)
    return figure


def spectrum(eigenvalues: pd.DataFrame, l2: float) -> Figure:
    figure = Figure((7.5, 4.2), layout="constrained")
    axes = figure.add_subplot()
    _lines(axes, eigenvalues, "number", "eigenvalue", "matrix", ("pi", 100), None)
    axes.axhline(l2, label=f"λ = {l2:g}", **GUIDE)
    axes.set(yscale="log", xlabel="Eigenvalue number k", ylabel="Eigenvalue, λ included")
    shared_legend(figure)
    return figure


def _lines(
    axes: Axes, rows: pd.DataFrame, x: str, y: str, hue: str, band: Any, marker: str | None
) -> None:
    """The mean over the repetitions, with a band."""
    named = rows.assign(**{hue: rows[hue].map(LABELS)})
    style = {"palette": COLOURS, "errorbar": band, "marker": marker, "markersize": 5}
    # The GGN often lies on the Hessian, which shows through its dashes.
    dashes = dict.fromkeys(COLOURS, "") | {LABELS["ggn"]: (3, 2)}
    sns.lineplot(named, x=x, y=y, hue=hue, style=hue, dashes=dashes, ax=axes, **style)
