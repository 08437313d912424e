"""A study in MLflow: a parent run, and a run per network.

Files are the source of truth. Runs are found again by a key of their contents, and each call logs
only what its run lacks, so repeating anything makes no duplicate.
"""

import getpass
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors.numpy import save_file

from sigmahat.core import storage
from sigmahat.data.checksums import md5
from sigmahat.pipeline import store
from sigmahat.pipeline.plan import Plan, members

store.quiet_environment()

import mlflow.store.tracking.sqlalchemy_store  # noqa: E402, F401 (once, before jobs are forked)
from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import Metric, Param, Run, RunTag  # noqa: E402

CHECKPOINT = "checkpoint.safetensors"
_KEY, _STUDY, _USER = "sigmahat.key", "sigmahat.study", "mlflow.user"
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # not the one for LLMs


class Tracker:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._study = plan, plan.study
        self._key = f"{plan.study.name}/{plan.keys.get('train') or plan.keys['summarise']}"
        self._logged_steps: dict[str, set[int]] = {}
        store.FOLDER.mkdir(exist_ok=True)
        # Parallel jobs would race to create the schema, the experiment and the parent run.
        with FileLock(store.FOLDER / "lock"):
            store.forget(plan)
            self._client = MlflowClient(store.other_uri() or _local_store())
            self._experiment = self._open_experiment()
            self._runs = self._find_runs()
            self._parent = self._open_run(self._key, self._study.name, {}, self._settings())

    def _open_experiment(self) -> str:
        name = self._study.tracking.experiment or self._study.name
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            location = None if store.other_uri() else store.artifact_root(name)
            return self._client.create_experiment(name, location, _TRAINING_VIEW)
        if experiment.lifecycle_stage != "active":  # a deleted experiment blocks its name
            self._client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id

    def _find_runs(self) -> dict[str, Run]:
        query, token = f'tags.`{_STUDY}` = "{self._study.name}"', None
        runs: dict[str, Run] = {}
        while True:
            page = self._client.search_runs([self._experiment], query, page_token=token)
            runs |= {run.data.tags[_KEY]: run for run in page}
            if not (token := page.token):
                return runs

    def _settings(self) -> dict[str, Any]:
        """What the networks depend on. MLflow's params can't change, so K and B are tags."""
        study = self._study.model_dump(mode="json")
        options = {f"model.{name}": value for name, value in study["model"]["options"].items()}
        basics = {"data": study["data"]["source"], **{k: study[k] for k in ("likelihood", "seed")}}
        return basics | {"model": study["model"]["source"]} | options | study["training"]

    def _open_run(self, key: str, name: str, tags: dict[str, str], params: dict[str, Any]) -> Run:
        if key not in self._runs:
            tags = {_KEY: key, _STUDY: self._study.name, _USER: getpass.getuser(), **tags}
            self._runs[key] = self._client.create_run(self._experiment, tags=tags, run_name=name)
        run = self._runs[key]
        if not run.data.params:
            values = {name: str(value) for name, value in params.items()}
            self._client.log_batch(
                run.info.run_id, params=[Param(*each) for each in values.items()]
            )
            run.data.params.update(values)
        return run

    def member_run(self, population: str, index: int) -> Run:
        return self._open_run(
            f"{self._key}/{population}/{index}{self._plan.keys.get(population, '')}",
            f"{population}-{index:03}",
            {"mlflow.parentRunId": self._parent.info.run_id},
            self._settings() | {"population": population, "member": index},
        )

    def log_method(self, name: str, scores: Mapping[str, float], **params: str) -> None:
        """A child run with one method's quality. A change in any setting replaces its scores."""
        tags = {"mlflow.parentRunId": self._parent.info.run_id}
        run = self._open_run(f"{self._key}/method/{name}", name, tags, self._settings() | params)
        self.log(run, {}, scores)
        self.set_status(run, "FINISHED")

    def log(self, run: Run, curve: Mapping[int, float], final: Mapping[str, float]) -> None:
        run_id, now = run.info.run_id, int(time.time() * 1000)
        if run_id not in self._logged_steps:
            known = "loss" in run.data.metrics and self._client.get_metric_history(run_id, "loss")
            self._logged_steps[run_id] = {point.step for point in known or ()}
        fresh = [step for step in curve if step not in self._logged_steps[run_id]]
        metrics = [Metric("loss", curve[step], now, step) for step in fresh]
        changed = {
            name: value for name, value in final.items() if run.data.metrics.get(name) != value
        }
        metrics += [Metric(name, value, now, 0) for name, value in changed.items()]
        if metrics:
            self._client.log_batch(run_id, metrics)
        self._logged_steps[run_id].update(fresh)

    def set_status(self, run: Run, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(run.info.run_id, status)
        else:
            self._client.set_terminated(run.info.run_id, status)

    def complete_pack(self, population: str, pack: str, retrained: bool = False) -> None:
        """Give each member's run its whole curve, its statistics and its checkpoint."""
        runs = [self.member_run(population, index) for index in members(pack)]
        pending = [(at, run) for at, run in enumerate(runs) if retrained or not self._is_whole(run)]
        if not pending:
            return
        networks = storage.read(self._plan.networks(population, pack))
        statistics = storage.read(self._plan.trained(population, pack))
        history = networks.group("history")
        for position, run in pending:
            costs = [row[position] for row in history["costs"].tolist()]
            final = {name: float(column[position]) for name, column in statistics.arrays.items()}
            self.log(run, dict(zip(history["steps"].tolist(), costs, strict=True)), final)
            with tempfile.TemporaryDirectory() as folder:
                save_file(networks.group(f"weights/{position}"), Path(folder, CHECKPOINT))
                self._client.log_artifact(run.info.run_id, str(Path(folder, CHECKPOINT)))
            self.set_status(run, "FINISHED")

    def _is_whole(self, run: Run) -> bool:
        if run.info.status != "FINISHED":
            return False
        return any(file.path == CHECKPOINT for file in self._client.list_artifacts(run.info.run_id))

    def log_predictor(self, manifest: Path) -> None:
        """As an MLflow model of the study's run, once for each version of its contents."""
        client, parent, name = self._client, self._parent.info.run_id, manifest.parent.name
        tags = {_KEY: md5(manifest)}
        query = f"source_run_id = '{parent}' AND tags.`{_KEY}` = '{tags[_KEY]}'"
        for model in client.search_logged_models([self._experiment], query):
            files = [file.path for file in client.list_logged_model_artifacts(model.model_id)]
            if model.status == "READY" and manifest.name in files:
                return
            client.delete_logged_model(model.model_id)
        model = client.create_logged_model(self._experiment, name, parent, tags)
        client.log_model_artifacts(model.model_id, str(manifest.parent))
        client.finalize_logged_model(model.model_id, "READY")

    def complete_study(self, metrics: Mapping[str, float]) -> None:
        plan, parent = self._plan, self._parent.info.run_id
        for path in (*plan.tables, *plan.figures):
            self._client.log_artifact(parent, str(path), path.parent.name)
        self._client.log_artifact(parent, str(plan.report))
        design = self._study.model_dump(
            include={"bootstrap", "delta", "ensemble", "quality", "timing"}
        )
        tags = [RunTag(f"{a}.{b}", str(v)) for a, part in design.items() for b, v in part.items()]
        self._client.log_batch(parent, tags=tags)
        self.log(self._parent, {}, metrics)
        self.set_status(self._parent, "FINISHED")
        for run in self._find_runs().values():  # left by a killed job, whose settings are now gone
            if run.info.status == "RUNNING" and run.data.tags.get(_USER) == getpass.getuser():
                self.set_status(run, "KILLED")


def _local_store() -> str:
    if not store.DATABASE.exists():
        with storage.atomic(store.DATABASE) as scratch:  # half a schema could never be opened
            MlflowClient(store.sqlite_uri(scratch)).search_experiments()
    store.mend_paths()
    return store.sqlite_uri()
