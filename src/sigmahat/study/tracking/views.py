"""Pages of MLflow's UI, which by itself opens on an empty one and hides children and metrics."""

import json
from collections.abc import Iterator

from sigmahat.study.tracking.connection import local_client
from sigmahat.study.tracking.tracker import KEY, Tracker

_METHODS = "mlflow.sharedViewState.methods"
_COLUMNS = ("accuracy", "rmse", "nll", "coverage", "auroc", "r2", "size", "total_s")


def save_view_of_methods(tracker: Tracker) -> None:
    state = {
        "searchFilter": f"tags.kind = 'method' and tags.mlflow.parentRunId = '{tracker.parent.id}'",
        "orderByKey": f"tags.`{KEY}`",
        "orderByAsc": True,
        "selectedColumns": [f"metrics.`{name}`" for name in _COLUMNS],
    }
    view = {"name": "Methods", "createdAt": tracker.parent.start, "state": json.dumps(state)}
    tracker.client.set_experiment_tag(tracker.experiment, _METHODS, json.dumps(view))


def local_pages(address: str) -> Iterator[str]:
    for experiment in local_client().search_experiments(order_by=["name"]):
        page = f"{address}/#/experiments/{experiment.experiment_id}/runs"
        page += "?workflowType=machine_learning"
        if experiment.experiment_id != "0":  # MLflow's own, which is empty
            yield f"\n{experiment.name}\n  Runs:    {page}"
        if _METHODS in experiment.tags:
            yield f"  Methods: {page}&viewStateShareKey=methods"
