rule predict_members:
    input:
        ancient(plan.data_checked),
        plan.trained("{population}", "{pack}"),
    output:
        plan.member_predictions("{population}", "{pack}"),
    log:
        plan.log("predict_members-{population}-{pack}"),
    threads: plan.study.compute.threads
    shell:
        "{STAGE} predict_members {wildcards.population} {wildcards.pack} 2>&1 | tee {log:q}"


rule reduce:
    input:
        lambda w: [plan.member_predictions(w.population, p) for p in plan.packs[w.population]],
    output:
        plan.bootstrap("{population}"),
    log:
        plan.log("reduce-{population}"),
    shell:
        "{STAGE} reduce {wildcards.population} 2>&1 | tee {log:q}"
