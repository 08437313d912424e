"""One run of the workflow. Only this file knows more of Snakemake than its manual promises."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml
from snakemake.common.configfile import load_configfile
from snakemake.exceptions import WorkflowError
from snakemake.logging import logger
from snakemake.settings.types import DeploymentMethod
from snakemake.utils import update_config

from sigmahat.data.memos import save_memos
from sigmahat.study import fork_server, results_folder
from sigmahat.study.config.sections import IDLE
from sigmahat.study.config.study import Study, parse_study
from sigmahat.study.graph import Graph
from sigmahat.study.job import STUDIES
from sigmahat.study.saved_networks import announcement
from sigmahat.study.tracking import live
from sigmahat.study.tracking.passwords import without_passwords


class Run:
    """Making one changes no file."""

    def __init__(self, workflow: Any, config: dict[str, Any], rules: Any, defaults: Path) -> None:
        self._workflow, self._announced = workflow, False
        handed_over = json.loads(os.environ.get(STUDIES, "{}"))
        is_main = self._is_main = workflow.modifier.is_main_snakefile()
        typed = _as_in_a_file(workflow.config_settings) if is_main else {}
        files = [os.path.relpath(file) for file in workflow.config_settings.configfiles]
        self._origin = {"files": files * is_main, "data": str(typed.get("data"))}
        with _plainly():
            if is_main and handed_over and not workflow.is_main_process:
                # A cluster's node reads the Snakefile too, and the config may have been edited.
                studies = [Study.model_validate(each["study"]) for each in handed_over.values()]
            else:
                update_config(settings := deepcopy(config), typed)
                given = bool(files if is_main else config)
                studies = list(
                    map(parse_study, [settings] if given else _defaults(defaults, settings))
                )
                for study in studies:
                    results_folder.require_own(study, self._origin)
        own = {
            s.name: {"study": s.model_dump(mode="json"), "origin": self._origin} for s in studies
        }
        os.environ[STUDIES] = json.dumps(own if is_main else handed_over | own)
        if uri := studies[0].tracking.uri:
            self._hand_over(uri, config)
        # Jobs keep the memory that they free: page faults would otherwise slow every step.
        os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**25))
        os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**30))
        os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        self.uses_conda = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
        self.graph = Graph(studies, rules, "python" if self.uses_conda else sys.executable)

    def _hand_over(self, uri: str, config: dict[str, Any]) -> None:
        """By environment alone. Snakemake prints, logs and reports its config and its arguments."""
        if self._workflow.is_main_process:
            os.environ["MLFLOW_TRACKING_URI"] = uri
        settings = self._workflow.config_settings
        for words in (sys.argv, settings.config_args or []):
            words[:] = map(without_passwords, words)
        for each in (config, self._workflow.config, settings.config, settings.overwrite_config):
            if isinstance(tracking := each.get("tracking"), dict) and tracking.get("uri") == uri:
                tracking["uri"] = without_passwords(uri)

    def announce_unless_onstart_will(self) -> None:
        no_hooks = getattr(self._workflow.execution_settings, "no_hooks", False)
        if self._workflow.output_settings.dryrun or no_hooks or not self._is_main:
            self._announce()

    def _announce(self) -> None:
        """Once, and only where the run was started."""
        if self._workflow.is_main_process and not self._announced:
            self._announced = True
            for study in self.graph.studies.values():
                _say(announcement(study, self.graph.untrained(study.name)))

    def begin(self) -> None:
        graph, jobs = self.graph, list(self._workflow.dag.needrun_jobs())
        stages = {job.rule.name.rpartition("_")[2] for job in jobs}  # a module's have a prefix
        with _plainly():
            for study in graph.studies.values():
                results_folder.claim(study)
        save_memos()
        if self._workflow.local_exec:
            fork_server.start(stages)
        if stages - {"adopt", "tidy", "prepare"}:
            self._announce()
        if "track" in stages:
            live.start(graph)

    def conclude(self) -> None:
        wanted = {str(file) for job in self._workflow.dag.jobs for file in job.output}
        for study in self.graph.studies.values():
            if str(finding := study.folder / "finding.txt") in wanted and finding.exists():
                _say(f"\n{finding.read_text('utf-8').rstrip()}")

    def tidy(self) -> None:
        for name, study in self.graph.studies.items():
            if self.graph.adoptable(name):
                raise WorkflowError(
                    f"{study.folder} holds networks from an earlier sigmahat, which tidy would "
                    "delete. Run the target `adopt` first, or else the study."
                )
            results_folder.tidy(study, self._origin, set(self.graph.keys.values()))


def _as_in_a_file(config_settings: Any) -> dict[str, Any]:
    """Snakemake takes all that is nested in a --config value for text, `false` and `null` too."""
    typed: dict[str, Any] = {}
    for key, _, text in (entry.partition("=") for entry in config_settings.config_args or ()):
        if isinstance(config_settings.config.get(key), dict | list) or text in ("null", "~"):
            update_config(typed, {key: yaml.safe_load(text)})
        else:
            typed[key] = config_settings.config.get(key)
    return typed


def _defaults(folder: Path, changes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A `configfile:` line would merge these into every other study."""
    digits, cubic = (load_configfile(folder / f"{name}.yaml") for name in ("digits", "cubic"))
    update_config(digits, changes)
    update_config(cubic, {key: changes[key] for key in changes.keys() & IDLE})
    is_another_study = changes.keys() & {"name", "data", "benchmark"}
    return [digits] if is_another_study else [digits, cubic]


@contextmanager
def _plainly() -> Iterator[None]:
    """Snakemake shows its own kind of error without a traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise WorkflowError(str(error)) from None


def _say(text: str) -> None:
    logger.info(text, extra={"for_the_user": True})
