"""The Delta-versus-bootstrap study: `snakemake --cores all [--configfile config/mnist.yaml]`."""

import os
import shlex
import shutil
import sys

from snakemake.common.configfile import load_configfile
from snakemake.utils import update_config

from sigmahat.pipeline import store
from sigmahat.pipeline.config import ConfigError, parse_study
from sigmahat.pipeline.plan import make_plan

# A `configfile:` line would merge the default study into every other one.
settings = {}
if not workflow.config_settings.configfiles:
    settings = load_configfile(str(workflow.current_basedir.join("config/digits.yaml")))
update_config(settings, config)

try:
    plan = make_plan(parse_study(settings))
except ConfigError as error:
    raise WorkflowError(str(error)) from None

if plan.study.tracking.uri:  # by environment, not in the plan's file: it may hold a password
    os.environ["MLFLOW_TRACKING_URI"] = plan.study.tracking.uri
plan.reconcile()
store.forget_if_deleted()
# Jobs keep the memory that they free: page faults would otherwise slow every step.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**25))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**30))

STAGE = f"{shlex.quote(sys.executable)} -P -m sigmahat.pipeline {shlex.quote(str(plan.file))}"


rule all:
    input:
        plan.report,
        plan.stamp("write_report"),
        plan.tables,
        plan.figures,
        store.receipt(plan),


rule tidy:
    """Delete what this study computed under other settings, code or data."""
    run:
        for folder in plan.superseded():
            print("Deleting", folder)
            shutil.rmtree(folder)


include: "workflow/rules/train.smk"
include: "workflow/rules/bootstrap.smk"
include: "workflow/rules/delta.smk"
include: "workflow/rules/report.smk"


wildcard_constraints:
    population="drwi|srwi|delta",
    pack=r"\d+-\d+",


onstart:
    plan.save()


onsuccess:
    print(f"Report: {plan.report}    Runs: sigmahat ui", file=sys.stderr)
