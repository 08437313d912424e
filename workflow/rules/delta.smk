rule decompose:
    input:
        ancient(plan.data_checked),
        plan.trained("delta", "{pack}"),
    output:
        plan.spectra("{pack}"),
    log:
        plan.log("decompose-{pack}"),
    threads: plan.study.compute.threads
    priority: 1
    shell:
        "{STAGE} decompose {wildcards.pack} 2>&1 | tee {log:q}"


rule predict_delta:
    input:
        ancient(plan.data_checked),
        plan.trained("delta", "{pack}"),
        plan.spectra("{pack}"),
    output:
        plan.delta_predictions("{pack}"),
    log:
        plan.log("predict_delta-{pack}"),
    threads: plan.study.compute.threads
    shell:
        "{STAGE} predict_delta {wildcards.pack} 2>&1 | tee {log:q}"


rule time_delta:
    input:
        ancient(plan.data_checked),
        plan.trained("delta", plan.packs["delta"][0]),
    output:
        plan.delta_timing,
    log:
        plan.log("time_delta"),
    threads: plan.study.compute.threads
    shell:
        "{STAGE} time_delta 2>&1 | tee {log:q}"
