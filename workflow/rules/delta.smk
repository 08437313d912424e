for plan in comparisons:

    rule:
        name: named(plan, "decompose")
        input: ancient(plan.ready), plan.trained("delta", "{pack}")
        output: plan.spectra("{pack}")
        log: plan.log("decompose-{pack}")
        threads: plan.study.compute.threads
        priority: 1
        params: plan.saved_in, "decompose"
        resources: **requests(plan.study, "decompose")
        shell: JOB

    rule:
        name: named(plan, "predict_delta")
        input: ancient(plan.ready), plan.trained("delta", "{pack}"), plan.spectra("{pack}")
        output: plan.delta_predictions("{pack}")
        log: plan.log("predict_delta-{pack}")
        threads: plan.study.compute.threads
        params: plan.saved_in, "predict_delta"
        resources: **requests(plan.study, "predict_delta")
        shell: JOB

    rule:
        name: named(plan, "time_delta")
        input:
            ancient(plan.ready),
            plan.trained("delta", plan.packs["delta"][0]),
            [plan.spectra(plan.packs["delta"][0])] * plan.study.times_the_saved_fit,
        output: plan.result("time_delta")
        log: plan.log("time_delta")
        threads: plan.study.compute.threads
        params: plan.saved_in, "time_delta"
        resources: **requests(plan.study, "time_delta")
        shell: JOB
