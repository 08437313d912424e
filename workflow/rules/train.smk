# Paths under work/ hold a key of the settings, code and data that made them (pipeline/plan.py).
# So no rule needs params, and the data's age is never a reason to train again.


rule prepare:
    output:
        touch(plan.data_checked),
    log:
        plan.log("prepare"),
    shell:
        "{STAGE} prepare 2>&1 | tee {log:q}"


rule train:
    input:
        ancient(plan.data_checked),
    output:
        plan.trained("{population}", "{pack}"),
    log:
        plan.log("train-{population}-{pack}"),
    threads: plan.study.compute.threads
    # The longest chain of jobs, and the first to show that max_rank does not fit in memory.
    priority: lambda wildcards: int(wildcards.population == "delta")
    shell:
        "{STAGE} train {wildcards.population} {wildcards.pack} 2>&1 | tee {log:q}"
