"""Make MLflow hold all that the files hold, whatever was lost or never logged."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from sigmahat.pipeline.plan import Plan
from sigmahat.pipeline.planning import manifests
from sigmahat.pipeline.tracking import Tracker


def run(plan: Plan) -> None:
    try:
        tracker = Tracker(plan)
        for population, pack in plan.all_packs:
            tracker.complete_pack(population, pack)
        for manifest in manifests(plan):
            tracker.log_predictor(manifest)
        tables = {path.stem: pd.read_csv(path) for path in plan.tables}
        if plan.trials:
            for (data, method), rows in tables["quality"].groupby(["data", "method"]):
                scores = dict(zip(rows.metric, rows.value, strict=True))
                tracker.log_method(f"{data} {method}", scores, data=str(data), method=method)
        tracker.complete_study(_headline_metrics(tables))
    except Exception as error:  # each kind of store has its own errors, and the remedy is the same
        raise OSError(
            f"MLflow failed: {error}\nAll results are safe in {plan.folder}. Check tracking.uri "
            "and the server, then run again: only this step will be repeated."
        ) from error


def _headline_metrics(tables: dict[str, pd.DataFrame]) -> dict[str, float]:
    def rows(table: str) -> Iterable[Any]:
        return tables[table].itertuples() if table in tables else ()

    metrics = {
        f"{r.quantity}/{r.estimator}/{r.bootstrap}": r.mean for r in rows("regression_summary")
    }
    metrics |= {f"total_s/{r.method}": r.total_s for r in rows("timing")}
    metrics |= {f"variance_share/{r.part}": r.share for r in rows("variance")}
    if "data" not in tables["quality"]:
        metrics |= {f"quality/{r.metric}/{r.method}": r.value for r in rows("quality")}
    return metrics
