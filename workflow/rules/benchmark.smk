for plan in (plan for plan in plans if plan.trials):

    rule check_set:
        output: touch(plan.set_checked("{key}"))
        log: plan.log("check_set-{key}")
        priority: 1
        params: plan.saved_in, "check_set"
        localrule: True  # a cluster's nodes often cannot download
        shell: JOB

    rule trial:
        input: lambda wildcards, plan=plan: ancient(plan.set_checked(wildcards.trial))
        output: plan.trial("{trial}")
        log: plan.log("trial-{trial}")
        threads: plan.study.compute.threads
        params: plan.saved_in, "trial"
        resources: **requests(plan.study, "trial")
        shell: JOB

    rule summarise:
        input: plan.all_trials
        output: plan.tables, plan.stamp("summarise")
        log: plan.log("summarise")
        params: plan.saved_in, "summarise"
        resources: **requests(plan.study, "summarise")
        shell: JOB
