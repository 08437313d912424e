"""Gather the stored results into tidy tables."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from sigmahat.core import storage
from sigmahat.evaluate.comparison import compare, relative_size
from sigmahat.pipeline.plan import Plan
from sigmahat.pipeline.timings import timing_rows, trained_networks
from sigmahat.report import tables
from sigmahat.report.paper import paper_for

Row = dict[str, Any]


def run(plan: Plan) -> None:
    study, assessed = plan.study, storage.read(plan.result("assess"))
    paper, networks = paper_for(study.data.source, study.model.source), trained_networks(plan)
    training = networks[networks.population.isin(["delta", "drwi", "srwi"])]
    frames = {
        "training": training,
        "training_summary": tables.summarise_training(training, paper),
        "timing": tables.complete_timing(pd.DataFrame(timing_rows(plan, networks)), paper),
        "spectrum": pd.concat(_spectra(plan)),
        "quality": pd.DataFrame(_quality(plan, assessed), columns=["method", "metric", "value"]),
        "curves": pd.DataFrame(assessed.header["curves"], columns=["curve", "method", "x", "y"]),
    }
    if "regression" in plan.table_names:
        frames["regression"] = pd.DataFrame(_regression(plan, assessed))
        frames["regression_summary"] = tables.summarise_regression(frames["regression"], paper)
    if "variance" in plan.table_names:
        frames["variance"] = _variance(plan, assessed)
    for path in plan.tables:
        storage.write_text(path, tables.as_csv(frames[path.stem]))


def _repetitions(plan: Plan, kind: str) -> Iterator[tuple[int, dict[str, storage.Array]]]:
    for pack in plan.packs["delta"]:
        for _, repetition in plan.members_used("delta", pack):
            name = f"{repetition}/{kind}"
            yield repetition, storage.read(plan.delta_predictions(pack), f"{name}/").group(name)


def _estimates(plan: Plan, assessed: storage.Stored) -> Iterator[tuple[Row, storage.Array, float]]:
    """Which estimate it is, its σ on the test set, and its largest ε."""
    delta, errors = plan.study.delta, dict(_repetitions(plan, "max_error"))
    for repetition, stds in _repetitions(plan, "std"):
        for estimator, rank in product(delta.estimators, delta.ranks):
            labels, key = {"estimator": estimator, "rank": rank}, f"{estimator}/{rank}"
            yield labels | {"repetition": repetition}, stds[key], float(errors[repetition][key])
    if "hybrid" in plan.study.methods:
        labels = {"estimator": "hybrid", "rank": delta.ranks[-1], "repetition": 0}
        yield labels, assessed.arrays["std/hybrid"], float(assessed.arrays["max_error/hybrid"])


def _regression(plan: Plan, assessed: storage.Stored) -> Iterator[Row]:
    settings = plan.study.bootstrap
    bootstraps = {kind: storage.read(plan.bootstrap(kind)) for kind in settings.kinds}
    for labels, std, error in _estimates(plan, assessed):
        for (kind, stored), replicates in product(bootstraps.items(), settings.sizes):
            yield {
                "estimator": labels["estimator"],
                "bootstrap": kind,
                "replicates": replicates,
                **labels,
                **compare(stored.arrays[str(replicates)], std)._asdict(),
                "max_error": error,
                "r2_ceiling": stored.header["ceilings"][str(replicates)],
            }


def _bootstrap(plan: Plan) -> tuple[storage.Array, float]:
    """The σ of all DRWI replicates, and the ceiling of R² against it."""
    size = str(plan.study.bootstrap.replicates)
    header, stds = storage.read(plan.bootstrap("drwi"), size)
    return stds[size], header["ceilings"][size]


def _quality(plan: Plan, assessed: storage.Stored) -> Iterator[tuple[str, str, float]]:
    withheld = [storage.read_header(path)["quality"] for path in plan.results("withhold")]
    bootstrap = _bootstrap(plan) if plan.study.bootstrap.kinds else None
    for method, scores in assessed.header["quality"].items():
        for each in withheld:
            scores = scores | each.get(method, {})
        if bootstrap and method not in ("network", "bootstrap"):
            reference, ceiling = bootstrap
            fit = compare(reference, std := assessed.arrays[f"std/{method}"])
            scores = scores | {
                "r2": fit.r2,
                "r2_ceiling": ceiling,
                "slope": fit.slope,
                "size": relative_size(std, reference),
            }
        yield from ((method, metric, value) for metric, value in scores.items())


def _variance(plan: Plan, assessed: storage.Stored) -> pd.DataFrame:
    """Networks that see the same rows differ by the seed alone. The rest is resampling."""
    size = plan.study.ensemble.members
    total = np.square(_bootstrap(plan)[0]).mean()
    seed = np.square(assessed.arrays["std/ensemble"]).mean() * size / (size - 1)
    seed = min(seed, total)  # both are estimates
    parts = {"resampling": total - seed, "seed": seed, "total": total}
    frame = pd.DataFrame({"part": parts.keys(), "variance": parts.values()})
    return frame.assign(share=frame.variance / total)


def _spectra(plan: Plan) -> Iterator[pd.DataFrame]:
    for repetition, spectra in _repetitions(plan, "eigenvalues"):
        for matrix, values in spectra.items():
            numbers = range(1, len(values) + 1)
            labels = {"matrix": matrix, "repetition": repetition}
            yield pd.DataFrame({**labels, "number": numbers, "eigenvalue": values})
