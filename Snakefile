"""sigmahat's studies: `snakemake --cores all [--configfile config/mnist.yaml]`."""


include: "workflow/rules/common.smk"


report: "workflow/report/overview.rst"


rule all:
    """The report, tables, figures and predictors of each study, and their runs in MLflow."""
    default_target: True
    input:
        everything,


include: "workflow/rules/prepare.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/methods.smk"
include: "workflow/rules/score.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/upkeep.smk"


onstart:
    run.begin()


onsuccess:
    run.conclude()
