for plan in comparisons:

    rule:
        name: named(plan, "export")
        input: ancient(plan.ready), plan.fitted
        output: plan.stamp("export"), manifests(plan)
        log: plan.log("export")
        threads: plan.study.compute.threads
        params: plan.saved_in, "export"
        resources: **requests(plan.study, "export")
        shell: JOB
