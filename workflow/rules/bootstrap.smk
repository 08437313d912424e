for plan in (plan for plan in comparisons if "reduce" in plan.keys):

    rule:
        name: named(plan, "predict_members")
        input: ancient(plan.ready), plan.trained("{population}", "{pack}")
        output: plan.member_predictions("{population}", "{pack}")
        log: plan.log("predict_members-{population}-{pack}")
        threads: plan.study.compute.threads
        params: plan.saved_in, "predict_members"
        resources: **requests(plan.study, "predict_members")
        shell: JOB

    rule:
        name: named(plan, "reduce")
        input: lambda wildcards, plan=plan: plan.all_member_predictions(wildcards.population)
        output: plan.bootstrap("{population}")
        log: plan.log("reduce-{population}")
        params: plan.saved_in, "reduce"
        resources: **requests(plan.study, "reduce")
        shell: JOB
