"""Make MLflow hold all that the files hold, whatever was lost or never logged."""

import pandas as pd

from sigmahat.pipeline.plan import Plan
from sigmahat.pipeline.tracking import Tracker


def run(plan: Plan) -> None:
    try:
        tracker = Tracker(plan)
        for population, pack in plan.all_packs:
            tracker.complete_pack(population, pack)
        tracker.complete_study(_headline_metrics(plan))
    except Exception as error:  # each kind of store has its own errors, and the remedy is the same
        raise OSError(
            f"MLflow failed: {error}\nAll results are safe in {plan.folder}. Check tracking.uri "
            "and the server, then run again: only this step will be repeated."
        ) from error


def _headline_metrics(plan: Plan) -> dict[str, float]:
    tables = {path.stem: pd.read_csv(path) for path in plan.tables}
    metrics = {
        f"{row.quantity}/{row.estimator}/{row.bootstrap}": row.mean
        for row in tables["regression_summary"].itertuples()
    }
    return metrics | {f"total_s/{row.method}": row.total_s for row in tables["timing"].itertuples()}
