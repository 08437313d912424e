"""A study's runs in MLflow: a parent for each choice of training settings, and its children.

A run is found again by its key and is given only what it lacks. MLflow cannot take back a parameter
or a metric, so a run that holds an outdated one is deleted, and restored if it is ever right again.
"""

import getpass
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sigmahat.study.config.study import Study
from sigmahat.study.keys import data_digest, digest, provenance
from sigmahat.study.population import Population
from sigmahat.study.splits import splits_of
from sigmahat.study.tracking import local_store
from sigmahat.study.tracking.connection import open_experiment
from sigmahat.study.tracking.logged import PREFIX

# isort: split
from mlflow.entities import Metric, Param, RunTag, ViewType

KEY, PARENT, DESCRIPTION = "sigmahat.key", "study", "mlflow.note.content"
_STUDY, _TRAINING, _USER, LOSS = "sigmahat.study", "sigmahat.training", "mlflow.user", "loss"


class Run:
    """What MLflow holds of a run, which is kept up to date so that it need not be asked again."""

    def __init__(self, found: Any) -> None:
        info, data = found.info, found.data
        self.id, self.location, self.start = info.run_id, info.artifact_uri, info.start_time
        self.status, self.is_deleted = info.status, info.lifecycle_stage != "active"
        curves = [name for name in data.metrics if name == LOSS or name.startswith(PREFIX)]
        self.params, self.tags = data.params, data.tags
        self.metrics = {name: value for name, value in data.metrics.items() if name not in curves}
        self.steps: dict[str, set[int] | None] = dict.fromkeys(curves)
        """Of each curve, or None until they are looked up."""


class Tracker:
    def __init__(self, study: Study) -> None:
        self.study, self._settings = study, _settings(study)
        self.client, self.experiment = open_experiment(study.tracking.experiment or study.name)
        local_store.mark_unfinished(study.name)
        self._tags = {_STUDY: study.name, _TRAINING: _training_key(study)}
        self.runs: dict[str, list[Run]] = defaultdict(list)
        for run in self._search(f"tags.`{_TRAINING}` = '{self._tags[_TRAINING]}'", ViewType.ALL):
            self.runs[run.tags[KEY]].append(run)
        active = [run for run in self.runs[PARENT] if not run.is_deleted]
        self._current = {PARENT: active[0]} if active else {}

    def _search(self, query: str, view: int) -> list[Run]:
        """On a server, a colleague may have a study of the same name."""
        own = {_STUDY: self.study.name} | ({_USER: _user()} if local_store.other_uri() else {})
        runs = list(page := self.client.search_runs([self.experiment], query, view))
        while token := page.token:
            runs += (
                page := self.client.search_runs([self.experiment], query, view, page_token=token)
            )
        return [Run(run) for run in runs if own.items() <= run.data.tags.items()]

    @property
    def parent(self) -> Run:
        return self._current.get(PARENT) or self.mirror(PARENT, self.study.name, {}, {})

    def mirror(
        self,
        key: str,
        name: str,
        params: Mapping[str, Any],
        metrics: Mapping[str, Any],
        curves: Mapping[str, Mapping[int, float]] = {},
        tags: Mapping[str, str] = {},
    ) -> Run:
        """A run that holds these and no others. Its key begins with its kind."""
        params = {k: str(v)[:6000] for k, v in {**self._settings, **params}.items()}  # its limit
        metrics = {k: float(v) for k, v in metrics.items() if math.isfinite(v)}  # NaN equals none
        tags = {KEY: key, "kind": key.split("/")[0], **self._tags, **tags}
        tags |= {"mlflow.parentRunId": self.parent.id} if key != PARENT else {}
        for run in sorted(self.runs[key], key=lambda run: run.is_deleted):
            if run.params.items() <= params.items() and run.metrics.items() <= metrics.items():
                break
        else:
            run = Run(self.client.create_run(self.experiment, None, tags | {_USER: _user()}, name))
            self.runs[key].append(run)
        if run.is_deleted:
            self.client.restore_run(run.id)
        self.client.log_batch(
            run.id,
            [Metric(k, v, run.start, 0) for k, v in metrics.items() if k not in run.metrics]
            + [point for each in curves.items() for point in self._new_points(run, *each)],
            [Param(*each) for each in params.items() - run.params.items()],
            [RunTag(*each) for each in tags.items() - run.tags.items()],
        )
        run.params, run.metrics, run.tags, run.is_deleted = params, metrics, tags, False
        self._current[key] = run
        return run

    def _new_points(self, run: Run, name: str, curve: Mapping[int, float]) -> list[Metric]:
        if run.status == "FINISHED":
            return []
        if (held := run.steps.get(name, set())) is None:
            held = {point.step for point in self.client.get_metric_history(run.id, name)}
        fresh, now = sorted(curve.keys() - held), int(time.time() * 1000)
        run.steps[name] = held | curve.keys()
        return [Metric(name, curve[step], now, step) for step in fresh]

    def set_status(self, run: Run, status: str) -> None:
        if status != run.status:
            change = self.client.update_run if status == "RUNNING" else self.client.set_terminated
            change(run.id, status)
            run.status = status

    def attach(self, run: Run, file: Path, subfolder: str = "") -> None:
        if folder := local_store.folder_of(run.location):
            local_store.link(file, folder / subfolder / file.name)
        else:
            self.client.log_artifact(run.id, str(file), subfolder or None)

    def close(self, delete_others: bool = False) -> None:
        """End what was interrupted. The others are these settings' runs that were not mirrored."""
        for run in self._search("attributes.status = 'RUNNING'", ViewType.ACTIVE_ONLY):
            self.set_status(run, "KILLED")
        for key, runs in self.runs.items() if delete_others else ():
            for run in runs:
                if run is not self._current.get(key) and not run.is_deleted:
                    self.client.delete_run(run.id)
        local_store.unfinished(self.study.name).unlink(missing_ok=True)


def _settings(study: Study) -> dict[str, Any]:
    given = study.model_dump(mode="json")
    options = {f"model.{name}": value for name, value in given["model"]["options"].items()}
    sources = {name: given[name]["source"] for name in ("data", "model")}
    training = {name: given["training"][name] for name in study.training.in_use()}
    training |= {f"trainer.{name}": value for name, value in training.pop("trainer", {}).items()}
    return sources | {k: given[k] for k in ("likelihood", "seed")} | options | training


def _training_key(study: Study) -> str:
    """What all the networks of a study depend on."""
    splits = [s for s in splits_of(study).values() if not (s.repeat or s.withholds_classes)]
    return digest(study.name, [[data_digest(s), provenance(s, Population("", 0))] for s in splits])


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
