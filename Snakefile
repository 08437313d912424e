"""sigmahat's studies: `snakemake --cores all [--configfile config/mnist.yaml]`."""

import os
import shutil
import sys

from snakemake.common.configfile import load_configfile
from snakemake.utils import update_config

from sigmahat.pipeline import forks, runs, store
from sigmahat.pipeline.config import ConfigError, parse_study
from sigmahat.pipeline.hardware import requests
from sigmahat.pipeline.plan import digest
from sigmahat.pipeline.planning import make_plan, manifests

is_main = workflow.modifier.is_main_snakefile()


def planned():
    # A `configfile:` line would merge the default studies into every other one.
    studies = [config]
    if not (workflow.config_settings.configfiles if is_main else config):
        studies = [load_configfile(workflow.source_path(f"config/{n}.yaml")) for n in ("digits", "cubic")]
        update_config(studies[0], config)
        update_config(studies[1], {key: config[key] for key in config.keys() & {"compute", "tracking"}})
        if config.keys() & {"name", "data", "benchmark"}:  # that is another study, not a variant
            del studies[1]
    try:
        return [make_plan(parse_study(settings)) for settings in studies]
    except ConfigError as error:
        raise WorkflowError(str(error)) from None


plans = (workflow.remote_exec and is_main and runs.inherited_plans()) or planned()
comparisons = [plan for plan in plans if not plan.trials]
PLAN_FILE = (digest([plan.model_dump(mode="json") for plan in plans]) if is_main else "module") + ".json"

if uri := plans[0].study.tracking.uri:  # by environment, not in a file: it may hold a password
    os.environ["MLFLOW_TRACKING_URI"] = uri
if workflow.remote_exec:
    store.keep_to_this_host()
else:
    for plan in plans:
        plan.reconcile()
        if not is_main:  # a module's onstart never runs
            plan.save(PLAN_FILE)
    store.forget_if_deleted()
# Jobs keep the memory that they free: page faults would otherwise slow every step.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**25))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**30))

# A rule's params are its study's folder and its stage, which never change and so rerun nothing.
JOB = (
    "{sys.executable:q} -P -m sigmahat.pipeline {params[0]:q}/"
    + ("{PLAN_FILE}" if is_main else PLAN_FILE)  # a module's commands can't see its variables
    + " {params[1]} {wildcards} 2>&1 | tee {log:q}"
)


def named(plan, stage):
    return stage if plan is plans[0] else f"{stage}_{plan.study.name}"


rule all:
    input:
        [[plan.report, plan.tables, plan.figures, manifests(plan), store.receipt(plan)] for plan in plans],
        [plan.stamp(stage) for plan in plans for stage in ("write_report", "export") if stage in plan.keys],


rule tidy:
    """Delete what these studies computed under other settings, code or data."""
    localrule: True
    run:
        for path in (path for plan in plans for path in plan.superseded()):
            print("Deleting", path)
            shutil.rmtree(path) if path.is_dir() else path.unlink()


include: "workflow/rules/train.smk"
include: "workflow/rules/bootstrap.smk"
include: "workflow/rules/delta.smk"
include: "workflow/rules/quality.smk"
include: "workflow/rules/export.smk"
include: "workflow/rules/benchmark.smk"
include: "workflow/rules/report.smk"


wildcard_constraints:
    population=r"[a-z_]+",
    pack=r"\d+-\d+",
    trial=r"\w+-\d+",


onstart:
    try:
        runs.begin(plans, PLAN_FILE)
    except OSError as error:
        raise WorkflowError(str(error)) from None
    if workflow.local_exec:
        forks.start()


onsuccess:
    reports = ", ".join(str(plan.report) for plan in plans)
    print(f"Report: {reports}    Runs: sigmahat ui", file=sys.stderr)
