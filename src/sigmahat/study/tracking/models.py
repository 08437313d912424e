"""A study's predictors as MLflow's logged models."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from sigmahat.data.checksums import md5
from sigmahat.serving.folder import MANIFEST
from sigmahat.study.keys import digest
from sigmahat.study.tracking import local_store
from sigmahat.study.tracking.tracker import DESCRIPTION, KEY, PARENT, Run, Tracker

# isort: split
from mlflow.entities import LoggedModel, LoggedModelOutput, Metric


def mirror_models(tracker: Tracker, folders: Mapping[Path, Run]) -> None:
    """Each folder takes the parameters, metrics and description of its method's run."""
    client, parent = tracker.client, tracker.parent.id
    wanted = {
        digest(folder.name, md5(folder / MANIFEST), parent, run.id): (folder, run)
        for folder, run in folders.items()
    }
    parents = ", ".join(f"'{run.id}'" for run in tracker.runs[PARENT])
    for model in client.search_logged_models([tracker.experiment], f"source_run_id IN ({parents})"):
        files = local_store.folder_of(model.artifact_location)
        is_whole = model.status == "READY" and (not files or (files / MANIFEST).exists())
        if is_whole and model.tags.get(KEY) in wanted:
            del wanted[model.tags[KEY]]
        elif KEY in model.tags and not _is_registered(tracker, model):
            client.delete_logged_model(model.model_id)
            if files:  # MLflow would keep them, and with them the space of an old predictor
                shutil.rmtree(files, ignore_errors=True)
    for key, (folder, run) in wanted.items():
        tags = {KEY: key, DESCRIPTION: run.tags[DESCRIPTION]}
        model = client.create_logged_model(
            tracker.experiment, folder.name, parent, tags, run.params
        )
        if files := local_store.folder_of(model.artifact_location):
            for file in filter(Path.is_file, folder.rglob("*")):
                local_store.link(file, files / file.relative_to(folder))
        else:
            client.log_model_artifacts(model.model_id, str(folder))
        scores = [
            Metric(name, value, run.start, 0, model_id=model.model_id)
            for name, value in run.metrics.items()
        ]
        client.log_batch(run.id, scores)
        client.log_outputs(parent, [LoggedModelOutput(model.model_id, 0)])
        client.finalize_logged_model(model.model_id, "READY")


def _is_registered(tracker: Tracker, model: LoggedModel) -> bool:
    versions = tracker.client.search_model_versions(f"run_id = '{model.source_run_id}'")
    return any(model.model_id in (version.source or "") for version in versions)
