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
from sigmahat.study.job import STUDIES, handed_over, studies_of_this_run
from sigmahat.study.saved_networks import announcement, saved_packs
from sigmahat.study.tracking import live
from sigmahat.study.tracking.passwords import without_passwords

# Jobs keep the memory that they free, in large pages: page faults would otherwise slow every step.
_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_DEFAULT_JOBS_PER_SECOND = 100


class Run:
    """Making one changes no file."""

    def __init__(self, workflow: Any, config: dict[str, Any], rules: Any, defaults: Path) -> None:
        self._workflow, self._announced = workflow, False
        self._is_main = workflow.modifier.is_main_snakefile()
        if self._is_main and handed_over() and not workflow.is_main_process:
            studies = studies_of_this_run()  # on a node, where the config may have been edited
        else:
            with _plainly():
                studies = self._configured(config, defaults)
        if uri := studies[0].tracking.uri:
            self._hand_over(uri, config)
        os.environ.update(_ALLOCATOR | dict(os.environ))
        self.uses_conda = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
        self.graph = Graph(studies, rules, "python" if self.uses_conda else sys.executable)

    def _configured(self, config: dict[str, Any], defaults: Path) -> list[Study]:
        """Check the studies, and hand them over to the jobs."""
        given = self._workflow.config_settings
        if self._is_main:
            typed, files, others = _as_in_a_file(given), given.configfiles, {}
        else:  # a Snakefile may load several as modules
            typed, others = {}, handed_over()
            files = [self._workflow.main_snakefile, *given.configfiles]
        update_config(settings := deepcopy(config), typed)
        is_default = not (files if self._is_main else config)
        studies = list(
            map(parse_study, _defaults(defaults, settings) if is_default else [settings])
        )
        origin = {"files": list(map(os.path.relpath, files)), "data": str(typed.get("data"))}
        for study in studies:
            results_folder.require_own(study, origin)
            others[study.name] = {"study": study.model_dump(mode="json"), "origin": origin}
        os.environ[STUDIES] = json.dumps(others)
        return studies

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

    @property
    def local_cores(self) -> int | None:
        """None where jobs go to a cluster."""
        return self._workflow.cores if self._workflow.local_exec else None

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
            _stop_polling(self._workflow.scheduler)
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
        """By now the rule `all` has named its inputs, so the graph knows every key in use."""
        graph = self.graph
        for name, study in graph.studies.items():
            if graph.adoptable(name):
                raise WorkflowError(
                    f"{study.folder} holds networks from an earlier sigmahat, which tidy would "
                    "delete. Run the target `adopt` first, or else the study."
                )
            packs = (pack for each in graph.populations(name) for pack in saved_packs(*each))
            adopted = [pack.folder for pack in packs if pack.is_adoptable]
            results_folder.tidy(
                study, handed_over()[name]["origin"], {*graph.keys.values()}, adopted
            )


def _stop_polling(scheduler: Any) -> None:
    """Under a limit on jobs per second, each job that ends makes Snakemake look over all ready jobs
    once more every second, for the rest of the run. Local jobs never reach the default limit."""
    limiter = scheduler.job_rate_limiter
    if limiter and limiter.max_jobs / limiter.timespan >= _DEFAULT_JOBS_PER_SECOND:
        scheduler.job_rate_limiter = None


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
