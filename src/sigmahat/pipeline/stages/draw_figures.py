"""Draw the figures from the tables and the stored predictions."""

from collections.abc import Callable, Mapping

import pandas as pd
from matplotlib.figure import Figure

from sigmahat.core import storage
from sigmahat.data.simulated import SIMULATIONS
from sigmahat.pipeline.plan import Plan
from sigmahat.report import benchmark_figures, figures, quality_figures
from sigmahat.report.paper import paper_for
from sigmahat.report.style import use_style

Drawers = dict[str, Callable[[], Figure]]


def run(plan: Plan) -> None:
    tables = {path.stem: pd.read_csv(path) for path in plan.tables}
    drawers = _for_benchmark(tables) if plan.trials else _for_comparison(plan, tables)
    use_style()
    for path in plan.figures:
        with storage.atomic(path) as scratch:
            drawers[path.stem]().savefig(scratch, dpi=130)


def _for_benchmark(tables: Mapping[str, pd.DataFrame]) -> Drawers:
    return {
        "scores": lambda: benchmark_figures.scores(tables["quality"]),
        "truth": lambda: benchmark_figures.truth(tables["truth"]),
    }


def _for_comparison(plan: Plan, tables: Mapping[str, pd.DataFrame]) -> Drawers:
    study, assessed = plan.study, storage.read(plan.result("assess"))
    paper, header = paper_for(study.data.source, study.model.source), assessed.header

    def scatter() -> Figure:
        bootstrap = storage.read(plan.bootstrap("drwi")).arrays[str(study.bootstrap.replicates)]
        own = (name for name in study.methods if name.startswith(("delta_", "hybrid")))
        stds = {name.removeprefix("delta_"): assessed.arrays[f"std/{name}"] for name in own}
        return figures.scatter(bootstrap, stds, tables["regression"], paper)

    def curves(*names: str) -> Callable[[], Figure]:
        return lambda: quality_figures.curve_panels(tables["curves"], names)

    def extremes() -> Figure:
        parts = assessed.group("extremes")
        if study.data.source == "digits":  # which are images, though they come flat
            parts["inputs"] = parts["inputs"].reshape(-1, 1, 8, 8)
        return quality_figures.extremes(parts, header["classes"], header["features"])

    def bands() -> Figure:
        simulation = SIMULATIONS[study.data.source]
        return quality_figures.bands(assessed.group("bands"), study.methods, simulation)

    return {
        "scatter": scatter,
        "by_rank": lambda: figures.by_rank(tables["regression"], paper),
        "by_replicates": lambda: figures.by_replicates(tables["regression"], paper),
        "spectrum": lambda: figures.spectrum(tables["spectrum"], header["l2"]),
        "calibration": curves("reliability", "risk_coverage", "calibration"),
        "shift": curves("noise", "rotation"),
        "by_members": curves(*(f"members_{m}" for m in ("error", "rmse", "nll", "brier", "crps"))),
        "extremes": extremes,
        "bands": bands,
    }
