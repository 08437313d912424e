"""Draw one of a study's figures."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from sigmahat.core.storage import Stored
from sigmahat.data.simulated import SIMULATIONS
from sigmahat.report import benchmark_figures, figures, quality_figures
from sigmahat.report.paper import paper_for
from sigmahat.report.style import use_style
from sigmahat.report.summary import Summary


def draw(name: str, summary: Summary, path: Path) -> None:
    facts, tables, arrays = summary.facts, summary.tables, Stored({}, summary.arrays)
    source, encoder = facts["study"]["data"]["source"], facts.get("encoder")
    paper = paper_for(source, facts["study"]["model"]["source"])
    stds = {k.removeprefix("delta_"): v for k, v in arrays.group("std").items()}

    def curves(*names: str) -> Callable[[], Figure]:
        return lambda: quality_figures.curve_panels(tables["curves"], names)

    drawers: dict[str, Callable[[], Figure]] = {
        "scores": lambda: benchmark_figures.scores(tables["quality"]),
        "truth": lambda: benchmark_figures.truth(tables["truth"]),
        "scatter": lambda: figures.scatter(
            stds["reference"],
            {k: stds[k] for k in tables["regression"].estimator.unique()},
            tables["regression"],
            paper,
        ),
        "by_rank": lambda: figures.by_rank(tables["regression"], paper),
        "by_replicates": lambda: figures.by_replicates(tables["regression"], paper),
        "spectrum": lambda: figures.spectrum(tables["spectrum"], tables["penalty"].l2.mean()),
        "calibration": curves("reliability", "risk_coverage", "calibration"),
        "shift": curves("noise", "rotation"),
        "by_members": curves(*(f"members_{m}" for m in ("error", "rmse", "nll", "brier", "crps"))),
        "extremes": lambda: quality_figures.extremes(
            arrays.group(f"extremes/{facts['recommended']}"),
            encoder["class_names"],
            encoder["feature_names"],
        ),
        "bands": lambda: quality_figures.bands(
            arrays.group("bands"), list(facts["methods"]), SIMULATIONS[source]
        ),
    }
    use_style()
    drawers[name]().savefig(path, format="png", dpi=100)
