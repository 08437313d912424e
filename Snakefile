"""sigmahat's studies: `snakemake --cores all [--configfile config/mnist.yaml]`."""


include: "workflow/rules/common.smk"
include: "workflow/rules/inputs.smk"


report: "workflow/report/overview.rst"


include: "workflow/rules/prepare.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/methods.smk"
include: "workflow/rules/score.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/upkeep.smk"


rule all:
    """The report, tables, figures and predictors of each study, and their runs in MLflow."""
    default_target: True
    input:
        everything(),


run.announce_unless_onstart_will()


onstart:
    run.begin()


onsuccess:
    run.conclude()
