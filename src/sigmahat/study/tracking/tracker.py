"""A study's runs in MLflow: a parent for each choice of training settings, and its children.

A run is found again by its key and is given only what it lacks. MLflow cannot take back a parameter
or a metric, so a run that holds an outdated one is deleted, and restored if it is ever right again.
"""

import getpass
import math
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from sigmahat.study.config.study import Study
from sigmahat.study.keys import data_digest, digest, provenance
from sigmahat.study.population import Population
from sigmahat.study.splits import splits_of
from sigmahat.study.tracking import local_store
from sigmahat.study.tracking.connection import connect

# isort: split
from mlflow.entities import Metric, Param, Run, RunTag, ViewType

KEY, KIND, CURVE = "sigmahat.key", "kind", "loss"
DESCRIPTION = "mlflow.note.content"
_STUDY, _TRAINING, _USER = "sigmahat.study", "sigmahat.training", "mlflow.user"
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # not the one for LLMs


class Tracker:
    def __init__(self, study: Study) -> None:
        self.study, self.training = study, _training_key(study)
        with FileLock(local_store.FOLDER / "lock"):  # two studies would race to make the schema
            self.client = connect()
            self.experiment = self._open_experiment()
        (mark := local_store.unfinished(study.name)).parent.mkdir(parents=True, exist_ok=True)
        for receipt in mark.parent.iterdir():
            receipt.unlink()
        mark.touch()
        self.runs: dict[str, list[Run]] = defaultdict(list)
        for run in self._search(f"tags.`{_TRAINING}` = '{self.training}'", ViewType.ALL):
            self.runs[run.data.tags[KEY]].append(run)
        self._current: dict[str, Run] = {}
        self._steps: dict[str, set[int]] = {}

    def _open_experiment(self) -> str:
        name = self.study.tracking.experiment or self.study.name
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            folder = (local_store.ARTIFACTS / digest(name)).resolve()
            location = None if local_store.other_uri() else folder.as_uri()
            return self.client.create_experiment(name, location, _TRAINING_VIEW)
        if experiment.lifecycle_stage != "active":  # a deleted experiment blocks its name
            self.client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id

    def _search(self, query: str, view: int = ViewType.ACTIVE_ONLY) -> Iterator[Run]:
        """On a server, a colleague may have a study of the same name."""
        own = {_STUDY: self.study.name} | ({_USER: _user()} if local_store.other_uri() else {})
        page = self.client.search_runs([self.experiment], query, view)
        runs = list(page)
        while page.token:
            page = self.client.search_runs([self.experiment], query, view, page_token=page.token)
            runs += page
        return (run for run in runs if own.items() <= run.data.tags.items())

    @property
    def settings(self) -> dict[str, Any]:
        """What the networks depend on."""
        study = self.study.model_dump(mode="json")
        options = {f"model.{name}": value for name, value in study["model"]["options"].items()}
        basics = {"data": study["data"]["source"], **{k: study[k] for k in ("likelihood", "seed")}}
        return basics | {"model": study["model"]["source"]} | options | study["training"]

    @property
    def parent(self) -> Run:
        if "study" not in self._current:
            active = (run for run in self.runs["study"] if run.info.lifecycle_stage == "active")
            self._current["study"] = next(active, None) or self.mirror("study", self.study.name)
        return self._current["study"]

    def mirror(
        self,
        key: str,
        name: str,
        params: Mapping[str, Any] = {},
        metrics: Mapping[str, float] = {},
        curve: Mapping[int, float] = {},
        tags: Mapping[str, str] = {},
    ) -> Run:
        """A run that holds these and no others. Its key begins with its kind."""
        texts = {name: str(value)[:6000] for name, value in {**self.settings, **params}.items()}
        own = {KEY: key, KIND: key.split("/")[0], _STUDY: self.study.name, _TRAINING: self.training}
        own |= {"mlflow.parentRunId": self.parent.info.run_id} if key != "study" else {}
        run = self._current[key] = self._open(name, texts, metrics, own | dict(tags))
        held, now, start = run.data, int(time.time() * 1000), run.info.start_time
        points = [Metric(CURVE, curve[step], now, step) for step in self._new_steps(run, curve)]
        self.client.log_batch(
            run.info.run_id,
            points + [Metric(k, v, start, 0) for k, v in metrics.items() if k not in held.metrics],
            [Param(*each) for each in texts.items() - held.params.items()],
            [RunTag(*each) for each in {**own, **tags}.items() - held.tags.items()],
        )
        held.params.update(texts)
        held.metrics.update(metrics)
        held.tags.update({**own, **tags})
        return run

    def _open(
        self, name: str, params: dict[str, str], metrics: Mapping[str, float], tags: dict[str, str]
    ) -> Run:
        runs = self.runs[tags[KEY]]
        for run in sorted(runs, key=lambda run: run.info.lifecycle_stage):  # active ones first
            final = {k: v for k, v in run.data.metrics.items() if k != CURVE}
            if run.data.params.items() <= params.items() and final.items() <= metrics.items():
                if run.info.lifecycle_stage != "active":
                    self.client.restore_run(run.info.run_id)
                    runs[runs.index(run)] = run = self.client.get_run(run.info.run_id)
                return run
        runs.append(self.client.create_run(self.experiment, None, tags | {_USER: _user()}, name))
        return runs[-1]

    def _new_steps(self, run: Run, curve: Mapping[int, float]) -> list[int]:
        if run.info.status == "FINISHED":
            return []
        if (run_id := run.info.run_id) not in self._steps:
            known = CURVE in run.data.metrics and self.client.get_metric_history(run_id, CURVE)
            self._steps[run_id] = {point.step for point in known or ()}
        fresh = [step for step in curve if step not in self._steps[run_id]]
        self._steps[run_id].update(fresh)
        return fresh

    def set_status(self, run: Run, status: str) -> None:
        if status == run.info.status:
            return
        if status == "RUNNING":
            self.client.update_run(run.info.run_id, status)
        else:
            self.client.set_terminated(run.info.run_id, status)
        run.info._status = status

    def attach(self, run: Run, file: Path, subfolder: str | None = None) -> None:
        if folder := local_store.folder_of(run.info.artifact_uri):
            local_store.link(file, folder / (subfolder or "") / file.name)
        else:
            self.client.log_artifact(run.info.run_id, str(file), subfolder)

    def delete_outdated(self) -> None:
        """Of these training settings, every run that this tracker has not mirrored."""
        for key, runs in self.runs.items():
            for run in runs:
                if run is not self._current.get(key) and run.info.lifecycle_stage == "active":
                    if run.info.status == "RUNNING":
                        self.set_status(run, "KILLED")
                    self.client.delete_run(run.info.run_id)
                    discard_files(run.info.artifact_uri)

    def close(self) -> None:
        """What still runs was interrupted, now or under earlier settings."""
        for run in self._search("attributes.status = 'RUNNING'"):
            self.set_status(run, "KILLED")
        local_store.unfinished(self.study.name).unlink(missing_ok=True)


def discard_files(location: str) -> None:
    """MLflow keeps the files of what is deleted, which would keep old predictors on the disk."""
    if folder := local_store.folder_of(location):
        shutil.rmtree(folder, ignore_errors=True)


def _training_key(study: Study) -> str:
    """What all the networks of a study depend on."""
    splits = [s for s in splits_of(study).values() if not (s.repeat or s.withholds_classes)]
    return digest(study.name, [[data_digest(s), provenance(s, Population("", 0))] for s in splits])


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def finite(values: Mapping[str, Any]) -> dict[str, float]:
    """NaN equals nothing, so a run that held one would always seem outdated."""
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}
