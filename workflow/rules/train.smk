# Paths under work/ hold a key of the settings, code and data that made them (pipeline/planning.py).
# So no setting is a param, and the data's age is never a reason to train again.

for plan in comparisons:

    rule:
        name: named(plan, "prepare")
        output: touch(plan.data_checked)
        log: plan.log("prepare")
        params: plan.saved_in, "prepare"
        localrule: True  # a cluster's nodes often cannot download
        shell: JOB

    if "tune" in plan.keys:

        rule:
            name: named(plan, "tune")
            input: ancient(plan.data_checked)
            output: plan.result("tune")
            log: plan.log("tune")
            threads: plan.study.compute.threads
            params: plan.saved_in, "tune"
            resources: **requests(plan.study, "tune")
            shell: JOB

    for trainer in dict.fromkeys(map(plan.trainer, plan.packs)):

        rule:
            name: named(plan, "train" if trainer == "train" else f"train_{trainer}")
            input: ancient(plan.ready)
            output: plan.trained("{population}", "{pack}", trainer)
            log: plan.log("train-{population}-{pack}")
            threads: plan.study.compute.threads
            # The longest chains of jobs, and the first to show that max_rank does not fit in memory.
            priority: lambda wildcards: int(wildcards.population in ("delta", "ensemble"))
            params: plan.saved_in, "train"
            resources: **requests(plan.study, "train")
            shell: JOB
