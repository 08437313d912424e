"""Figures of each method's quality: calibration, shifts, ensemble size, and single inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sigmahat.core.storage import Array
from sigmahat.data.simulated import Simulation
from sigmahat.report.labels import LABELS
from sigmahat.report.style import COLOURS, GUIDE, panels, shared_legend

_TRUTH: dict[str, Any] = GUIDE | {"color": "black"}
_AXES = {
    "reliability": ("Stated confidence", "Accuracy"),
    "risk_coverage": ("Share of inputs kept, least doubted first", "Error rate"),
    "calibration": ("Stated coverage", "Actual coverage"),
    "noise": ("Noise, in deviations of the inputs", "Mean uncertainty score"),
    "rotation": ("Rotation in degrees", "Mean uncertainty score"),
}


def curve_panels(curves: pd.DataFrame, names: Sequence[str]) -> Figure:
    """A panel for each of the named curves that the study has, and a line for each method."""
    present = [name for name in names if (curves.curve == name).any()]
    figure = panels(len(present) or 1)
    if not present:
        figure.axes[0].set_title("Not measured for these inputs")
    for axes, name in zip(figure.axes, present, strict=False):
        for method, rows in curves[curves.curve == name].groupby("method", sort=False):
            label = LABELS[method]
            axes.plot(rows.x, rows.y, ".-", label=label, color=COLOURS[label], markersize=4)
        if name in ("reliability", "calibration"):
            axes.axline((1, 1), slope=1, label="ideal", **GUIDE)
        if name not in _AXES:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        x, y = _AXES.get(name) or ("Members M", LABELS[name.removeprefix("members_")])
        axes.set(xlabel=x, ylabel=y)
    if curves[curves.curve.isin(present)].method.nunique() > 1:
        shared_legend(figure)
    return figure


def extremes(parts: Mapping[str, Array], classes: Sequence[str], features: Sequence[str]) -> Figure:
    """The most certain test inputs, then the least: as images if they are, else as rows."""
    inputs = parts["inputs"].astype(float)
    count = len(parts["inputs"]) // 2
    names = list(classes or "01")
    captions = [
        f"{names[guess]:.12}" + (f", is {names[label]:.12}" if label != guess else "")
        for guess, label in zip(parts["guesses"], parts["labels"], strict=True)
    ]
    images = inputs.ndim == 4
    figure = Figure((11.5, 3.4 if images else 5), layout="constrained")
    halves = figure.subfigures(1 + images, 2 - images, squeeze=False).flat
    for half, start, title in zip(
        halves, (0, count), ("Most certain", "Least certain"), strict=True
    ):
        rows = range(start, start + count)
        low, high = sorted(parts["scores"][[rows[0], rows[-1]]])
        half.suptitle(f"{title}: uncertainty score {low:.2g} to {high:.2g}", fontsize=11)
        if images:
            for axes, row in zip(half.subplots(1, count, squeeze=False)[0], rows, strict=True):
                pixels = (inputs[row] - inputs.min()) / (np.ptp(inputs) or 1)
                shown = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
                axes.imshow(shown, cmap="gray_r", vmin=0, vmax=1)
                axes.set_title(captions[row], fontsize=8, parse_math=False)
                axes.set_axis_off()
            continue
        axes, table = half.subplots(), inputs.reshape(len(inputs), -1)
        reach = np.abs(table).max() or 1
        axes.imshow(table[rows], cmap="vlag", vmin=-reach, vmax=reach, aspect="auto")
        axes.set_yticks(range(count), [captions[row] for row in rows], fontsize=8, parse_math=False)
        if 0 < len(features) <= 30:
            ticks = [f"{name:.20}" for name in features]
            axes.set_xticks(range(len(ticks)), ticks, rotation=90, fontsize=8, parse_math=False)
        axes.grid(False)
    return figure


def bands(parts: Mapping[str, Array], methods: Sequence[str], simulation: Simulation) -> Figure:
    """Each method along a single input, with the noise and the epistemic σ that they predict."""
    x, truth = parts["x"][:, 0], simulation.mean(parts["x"])[:, 0]
    inside = (simulation.span[0] <= x) & (x <= simulation.span[1])
    views = [("network", inside), *((method, np.ones_like(inside)) for method in methods)]
    figure = panels(len(views) + 2)
    for axes, (method, shown) in zip(figure.axes, views, strict=False):
        mean, epistemic, noise = parts[f"method/{method}"][shown].T
        axes.plot(
            parts["train_x"],
            parts["train_y"],
            ".",
            color="0.6",
            markersize=1.5,
            label="training data",
        )
        axes.plot(x[shown], truth[shown], label="truth", **_TRUTH)
        axes.plot(x[shown], mean, color="C0", label="mean")
        for std, colour, label in (
            (np.hypot(epistemic, noise), "C0", "± 2 total σ"),
            (epistemic, "C1", "± 2 epistemic σ"),
        ):
            axes.fill_between(
                x[shown],
                mean - 2 * std,
                mean + 2 * std,
                color=colour,
                alpha=0.3,
                linewidth=0,
                label=label,
            )
        axes.set(title=LABELS[method] + ", training range" * (shown is inside), xlabel="x")
        axes.set_ylim(1.3 * truth[shown].min(), 1.3 * truth[shown].max())
    noise_axes, spread_axes = figure.axes[-2:]
    assert simulation.noise is not None
    noise_axes.plot(x[inside], simulation.noise(parts["x"])[inside], **_TRUTH)
    for method in methods:
        (_, epistemic, noise), colour = parts[f"method/{method}"].T, COLOURS[LABELS[method]]
        noise_axes.plot(x[inside], noise[inside], color=colour, linewidth=1.2, label=LABELS[method])
        if epistemic.any():
            spread_axes.plot(x, epistemic, color=colour, linewidth=1.2)
    noise_axes.set(title="Predicted noise", xlabel="x", ylim=(0, None))
    spread_axes.set(title="Epistemic σ", xlabel="x", yscale="log")
    spread_axes.axvspan(*simulation.span, color="0.93", zorder=0)
    shared_legend(figure)
    return figure
