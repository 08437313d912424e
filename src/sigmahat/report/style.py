"""What all figures share: colours, guide lines, and a sheet of panels that suits a phone."""

import math
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from PIL import Image

from sigmahat.report.summary import Summary

GUIDE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 1}
PALETTE = (
    *("#949494", "#ca9161", "#0173b2", "#de8f05", "#029e73", "#d55e00", "#cc78bc"),
    *("#00565e", "#56b4e9", "#222222", "#a0142c", "#9aa32a", "#3b2f9e", "#fbafe4"),
)

# In inches. On a screen of 390 pixels, text of 10 points is then 10 pixels high.
_WIDTH, _TEXT_LINE, _LETTER = 5.4, 0.18, 0.083
_AXIS_LABELS, GAP = 0.82, 0.14
_DPI = 150


def use_style() -> None:
    matplotlib.rcParams.update(
        {
            "font.size": 10,
            "axes.titlesize": 10,
            "axes.titley": 1.0,  # so that no title has to be measured
            "axes.grid": True,
            "axes.axisbelow": True,
            "axes.edgecolor": "0.8",
            "axes.formatter.limits": (-3, 5),
            "grid.color": "0.92",
            "xtick.major.size": 0,
            "ytick.major.size": 0,
            "text.parse_math": False,  # users' names may hold a $
        }
    )


def line_of(summary: Summary, method: str) -> dict[str, Any]:
    """Its colour is set by its place in the study, and the recommended method stands out."""
    place = list(summary.facts["methods"]).index(method)
    chosen = method == summary.facts.get("recommended")
    return {
        "label": summary.facts["methods"][method]["label"],
        "color": PALETTE[place % len(PALETTE)],
        "linewidth": 2.2 if chosen else 1.2,
        "zorder": 3 if chosen else 2,
    }


def room_for(labels: Iterable[str]) -> float:
    """About how many inches the longest takes."""
    return _LETTER * max(map(len, labels), default=0)


def use_log_scale(axes: Axes) -> None:
    """With plain labels and no minor ticks, which are slow to draw."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(
        LogLocator(subs=(1,) if high > 200 * low else (1, 2, 5), numticks=7)
    )
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())


class Sheet:
    """Panels in at most two columns, above one legend.

    Its margins are fixed, since measuring every label takes longer than drawing it.
    """

    def __init__(self, count: int, columns: int = 2, height: float | None = None) -> None:
        self._columns = min(columns, count)
        self._height = height or (1.65 if self._columns > 1 else 2.6)
        self.figure = Figure(dpi=_DPI)
        self.panels = [self.figure.add_axes((0, 0, 1, 1)) for _ in range(count)]
        for axes in self.panels:
            axes.locator_params(nbins=4 if self._columns > 1 else 6)
        self.left, self.between, self.below = _AXIS_LABELS, _AXIS_LABELS + GAP / 2, 0.55
        """The room for labels: left of the first column, between columns, and below a panel."""

    def name_rows(self, names: list[str]) -> None:
        """Put the same names up the side of every row of panels, the first at the top."""
        self.left, self.between = GAP + room_for(names), 2 * GAP
        for place, axes in enumerate(self.panels):
            shown = [""] * len(names) if place % self._columns else names
            axes.set_yticks(range(len(names)), shown)
            axes.set_ylim(len(names) - 0.5, -0.5)

    def save(self, path: Path) -> None:
        self._lay_out(below=self._add_legend())
        canvas = FigureCanvasAgg(self.figure)
        canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        # A palette makes the file much smaller.
        image = image.quantize(method=Image.Quantize.FASTOCTREE)
        # It also averages the background with the palest shades, which would show on the page.
        image.putpalette([255 if level > 252 else level for level in image.getpalette() or ()])
        image.save(path, "png")

    def _add_legend(self) -> float:
        """And return its height."""
        entries: dict[str, Any] = {}
        for axes in self.panels:
            handles, labels = axes.get_legend_handles_labels()
            entries |= dict(zip(labels, handles, strict=True))
        if not entries:
            return 0
        columns = max(1, int(_WIDTH / (0.45 + room_for(entries))))
        spacing: dict[str, Any] = {"columnspacing": 1, "handlelength": 1.6, "labelspacing": 0.35}
        self.figure.legend(
            entries.values(), entries, loc="lower center", ncols=columns, frameon=False, **spacing
        )
        return GAP + math.ceil(len(entries) / columns) * 0.2

    def _lay_out(self, below: float) -> None:
        columns, rows = self._columns, math.ceil(len(self.panels) / self._columns)
        width = (_WIDTH - self.left - GAP - self.between * (columns - 1)) / columns
        letters = int((width + 2 * GAP) / _LETTER)
        for axes in self.panels:
            lines = axes.get_title().splitlines()
            axes.title.set_text("\n".join(textwrap.fill(line, letters) for line in lines))
        title_lines = max(len(axes.get_title().splitlines()) for axes in self.panels)
        pitch = self.below + self._height + GAP + _TEXT_LINE * title_lines
        height = below + rows * pitch + GAP / 2
        self.figure.set_size_inches(_WIDTH, height)
        for place, axes in enumerate(self.panels):
            row, column = divmod(place, columns)
            x = self.left + column * (width + self.between)
            y = below + (rows - 1 - row) * pitch + self.below
            # The last panel takes what is left of its row.
            own = _WIDTH - GAP - x if axes is self.panels[-1] else width
            axes.set_position((x / _WIDTH, y / height, own / _WIDTH, self._height / height))
