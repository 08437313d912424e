"""Figures of each method's quality: calibration, shifts, ensemble size, and single inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sigmahat.core.storage import Array, Stored
from sigmahat.data.simulated import SIMULATIONS
from sigmahat.report import views
from sigmahat.report.style import GAP, GUIDE, PALETTE, Sheet, line_of, room_for, use_log_scale
from sigmahat.report.summary import Summary
from sigmahat.report.terms import term

_TRUTH: dict[str, Any] = GUIDE | {"color": "black"}
_AXES = {
    "reliability": ("Stated confidence", "Accuracy"),
    "risk_coverage": ("Share of inputs kept", "Error rate"),
    "calibration": ("Stated coverage", "Actual coverage"),
    "noise": ("Added noise, in input sd", "Mean uncertainty score"),
    "rotation": ("Rotation in degrees", "Mean uncertainty score"),
}
_IMAGES_ACROSS, _MOST_NAMED_FEATURES = 6, 24


def curve_panels(summary: Summary, names: Sequence[str]) -> Sheet:
    """A panel for each of the named curves that the study has, and a line for each method.

    A curve that is not among `_AXES` is named X_Y, after its axes.
    """
    curves = summary.tables["curves"]
    present = [name for name in names if (curves.curve == name).any()]
    sheet = Sheet(len(present) or 1)
    if not present:
        sheet.panels[0].set_title("This was not measured for these inputs.")
    for axes, name in zip(sheet.panels, present, strict=False):
        own = curves[curves.curve == name]
        for method, rows in own.groupby("method", sort=False):
            axes.plot(
                *rows[["x", "y"]].to_numpy().T, ".-", markersize=3, **line_of(summary, method)
            )
        if name in ("reliability", "calibration"):
            axes.axline((1, 1), slope=1, label="ideal", **GUIDE)
        if (own.x % 1 == 0).all():
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        x, y = _AXES.get(name) or (term(part).label for part in name.partition("_")[::2])
        axes.set(xlabel=x, ylabel=y)
    return sheet


def extremes(summary: Summary) -> Sheet:
    """The recommended method's most certain test inputs, then its least: as images, or as rows."""
    facts = summary.facts
    parts = Stored({}, summary.arrays).group(f"extremes/{facts['recommended']}")
    inputs, names = parts["inputs"].astype(float), list(facts["encoder"]["class_names"] or "01")
    if facts["study"]["data"]["source"] == "digits":  # which are images, though they come flat
        inputs = inputs.reshape(-1, 1, 8, 8)
    captions = [
        f"{names[guess]:.10}" + (f", is {names[label]:.10}" if label != guess else "")
        for guess, label in zip(parts["guesses"], parts["labels"], strict=True)
    ]
    if inputs.ndim == 4:
        sheet = _as_images(inputs, captions)
    else:
        sheet = _as_rows(inputs, captions, facts["encoder"]["feature_names"])
    halves = zip(sheet.panels, ("Most", "Least"), np.split(parts["scores"], 2), strict=True)
    for axes, which, scores in halves:
        axes.set_title(f"{which} certain: scores {scores.min():.2g} to {scores.max():.2g}")
    return sheet


def _as_images(inputs: Array, captions: Sequence[str]) -> Sheet:
    sheet, count = Sheet(2, columns=1, height=2.4), len(inputs) // 2
    sheet.left, sheet.below = GAP, 0.05
    for number, pixels in enumerate((inputs - inputs.min()) / (np.ptp(inputs) or 1)):
        axes, (row, x) = sheet.panels[number // count], divmod(number % count, _IMAGES_ACROSS)
        shown, y = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0), 1.4 * row
        axes.imshow(shown, "gray_r", vmin=0, vmax=1, extent=(x + 0.05, x + 0.95, y + 0.9, y))
        caption = captions[number].replace(", is ", "\nis ")
        axes.text(x + 0.5, y + 0.95, caption, ha="center", va="top", fontsize=8.5)
    for axes in sheet.panels:
        axes.set(xlim=(0, _IMAGES_ACROSS), ylim=(2.8, 0))
        axes.set_axis_off()
    return sheet


def _as_rows(inputs: Array, captions: Sequence[str], features: Sequence[str]) -> Sheet:
    table, count = inputs.reshape(len(inputs), -1), len(inputs) // 2
    sheet, reach = Sheet(2, columns=1, height=2.2), np.abs(table).max() or 1
    named = len(features) == table.shape[1] <= _MOST_NAMED_FEATURES
    ticks = [f"{name:.14}" for name in features] if named else []
    sheet.left = GAP + room_for(captions)
    sheet.below += room_for(ticks)
    for axes, start in zip(sheet.panels, (0, count), strict=True):
        axes.imshow(table[start : start + count], "RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
        axes.set_yticks(range(count), captions[start : start + count])
        if named:
            axes.set_xticks(range(len(ticks)), ticks, rotation=90)
        axes.set_xlabel("Features: blue is low and red is high")
        axes.grid(False)
    return sheet


def bands(summary: Summary) -> Sheet:
    """Each method along a single input, then the noise and the error bars that they predict."""
    parts, methods = Stored({}, summary.arrays).group("bands"), list(summary.facts["methods"])
    simulation = SIMULATIONS[summary.facts["study"]["data"]["source"]]
    assert simulation.noise is not None
    x, truth = parts["x"][:, 0], simulation.mean(parts["x"])[:, 0]
    inside = (simulation.span[0] <= x) & (x <= simulation.span[1])
    shown = [(views.LONE_NETWORK, inside), *((method, np.ones_like(inside)) for method in methods)]
    sheet = Sheet(len(shown) + 2, height=1.5)
    sheet.left, sheet.between, sheet.below = 0.55, 0.6, 0.3  # no axis has a label
    for axes, (method, part) in zip(sheet.panels, shown, strict=False):
        points: dict[str, Any] = {"color": "0.6", "markersize": 1.5, "label": "training data"}
        axes.plot(parts["train_x"], parts["train_y"], ".", **points)
        axes.plot(x[part], truth[part], label="truth", **_TRUTH)
        _prediction(axes, x[part], *parts[f"method/{method}"][part].T)
        axes.set_title(views.label(summary, method) + ", close up" * (part is inside))
        axes.set_ylim(1.3 * truth[part].min(), 1.3 * truth[part].max())
    noise_axes, spread_axes = sheet.panels[-2:]
    noise_axes.plot(x[inside], simulation.noise(parts["x"])[inside], **_TRUTH)
    for method in methods:
        (_, epistemic, noise), line = parts[f"method/{method}"].T, line_of(summary, method)
        noise_axes.plot(x[inside], noise[inside], **line)
        if epistemic.any():
            spread_axes.plot(x, epistemic, **line)
    noise_axes.set(title="Predicted noise", ylim=(0, None))
    spread_axes.set_title("Error bar σ")
    spread_axes.axvspan(*simulation.span, color="0.93", zorder=0)
    use_log_scale(spread_axes)
    return sheet


def _prediction(axes: Axes, x: Array, mean: Array, epistemic: Array, noise: Array) -> None:
    axes.plot(x, mean, color=PALETTE[2], linewidth=1.2, label="prediction")
    for std, colour, label in (
        (np.hypot(epistemic, noise), PALETTE[2], "± 2 total σ"),
        (epistemic, PALETTE[3], "± 2 σ"),
    ):
        axes.fill_between(x, mean - 2 * std, mean + 2 * std, fc=colour, alpha=0.3, label=label)
