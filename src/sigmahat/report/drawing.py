"""Draw one of a study's figures."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from sigmahat.report import benchmark_figures, figures, quality_figures
from sigmahat.report.quality_figures import curve_panels
from sigmahat.report.style import Sheet, use_style
from sigmahat.report.summary import Summary

_DRAWERS: dict[str, Callable[[Summary], Sheet]] = {
    "scatter": figures.scatter,
    "by_rank": figures.by_rank,
    "by_replicates": figures.by_replicates,
    "spectrum": figures.spectrum,
    "calibration": partial(curve_panels, names=("reliability", "risk_coverage", "calibration")),
    "shift": partial(curve_panels, names=("noise", "rotation")),
    "extremes": quality_figures.extremes,
    "bands": quality_figures.bands,
    "scores": benchmark_figures.scores,
    "truth": benchmark_figures.truth,
}


def draw(name: str, summary: Summary, path: Path) -> None:
    """As a PNG. Any other figure, by_X, shows the curves that a method has named X_METRIC."""
    use_style()
    if name in _DRAWERS:
        sheet = _DRAWERS[name](summary)
    else:
        curves, prefix = summary.tables["curves"].curve.unique(), f"{name.removeprefix('by_')}_"
        sheet = curve_panels(summary, [curve for curve in curves if curve.startswith(prefix)])
    sheet.save(path)
